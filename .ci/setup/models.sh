# transformers, bitsandbytes and safetensors are the oracles of the model tests.
pip install -q --no-compile huggingface-hub tokenizers jinja2 transformers bitsandbytes safetensors torch==2.13.0
