"""The ops, one file for each family. The public ones are exported from `tensorlab` itself."""
