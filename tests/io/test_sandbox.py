"""A script on a dry run leaves nothing behind, and still sees its own writes."""

import hashlib
import json
import os
import sqlite3
import sys
from contextlib import closing

import pytest
from support import require_module, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the guard is tested on Linux")


@pytest.fixture
def tree(tmp_path):
    for folder in ("work/real/deep", "tmp", "hub"):
        (tmp_path / folder).mkdir(parents=True)
    for name in ("a", "b", "c", "deep/d"):
        (tmp_path / "work/real" / name).write_text("real")
    with closing(sqlite3.connect(tmp_path / "work/real/db")) as db:
        db.execute("create table best as select 2.5 as loss")
    return tmp_path


def contents(tree):
    return {
        path: (path.is_file() and path.read_bytes(), path.lstat().st_mode)
        for path in tree.rglob("*")
    }


def run(tree, script, *options, start=("-m", "tensorlab")):
    """The command's result, and the paths that differ afterwards."""
    (tree / "work/job.py").write_text(script)
    before, env = contents(tree), {"TMPDIR": str(tree / "tmp"), "HF_HUB_CACHE": str(tree / "hub")}
    result = run_python(*start, "profile", *options, "job.py", cwd=tree / "work", env=env)
    changed = before.items() ^ contents(tree).items()
    return result, {os.path.relpath(path, tree) for path, _ in changed}


DRY = ("--backend", "dry-run:h100")

ROUTES = """\
import atexit, ctypes, io, multiprocessing, os, pathlib, shutil, sqlite3, subprocess, sys, threading
import numpy as np
import tensorlab as tl
from safetensors.numpy import save_file

w = tl.randn(4).numpy()
libc = ctypes.CDLL(None)

def in_thread():
    thread = threading.Thread(target=libc.unlink, args=(b"real/b",))
    thread.start(), thread.join()

def forked():
    child = multiprocessing.get_context("fork").Process(target=libc.rmdir, args=(b"../hub",))
    child.start(), child.join()

for route in (
    lambda: save_file({"w": w}, "real/a"),
    lambda: sqlite3.connect("file:real/db", uri=True).execute("drop table best"),
    lambda: subprocess.run("echo 0 > real/a; echo 0 > new; mv real old", shell=True),
    lambda: subprocess.run([sys.executable, "-S", "-c", "open('real/c', 'w')"]),
    lambda: libc.truncate(b"real/a", 0),
    lambda: libc.mkdir(b"made", 0o777),
    lambda: libc.symlink(b"real/a", b"link"),
    lambda: io.FileIO("real/a", "w"),
    lambda: os.unlink("a", dir_fd=os.open("real", os.O_RDONLY)),
    in_thread,
    forked,
    lambda: np.memmap("real/c", mode="r+").fill(0),
    lambda: np.save("cache.npy", w),
    lambda: os.chmod("real/a", 0o600),
    lambda: (tl.save({"w": w}, "real/b"), tl.save({"w": tl.ones(2**25)}, "real/c")),
    lambda: shutil.rmtree("real/deep"),
):
    try:
        route()
    except Exception:
        pass
    print("tried")
atexit.register(pathlib.Path("real/a").write_text, "zeros")
atexit.register(libc.unlink, b"real/c")
"""


def test_no_route_changes_the_tree(tree):
    require_module("safetensors")
    result, changed = run(tree, ROUTES, *DRY, "--html", "page.html")
    assert result.returncode == 0 and result.stdout.count("tried") == 16, result.stderr
    assert changed == {"work/page.html"}
    for text in (result.stdout, (tree / "work/page.html").read_text()):
        assert "Changed only in a scratch folder" in text and "cache.npy" in text


@pytest.mark.slow
def test_those_routes_do_write_without_the_guard(tree):
    require_module("safetensors")
    _, changed = run(tree, ROUTES, *DRY, "--unguarded")
    assert {"work/new", "work/old", "work/made", "work/link", "hub"} <= changed
    assert "work/cache.npy" not in changed


EVERYDAY = """\
import glob, gzip, logging, multiprocessing, os, shutil, sqlite3, tarfile, tempfile
from pathlib import Path
import numpy as np
import tensorlab as tl

def show(*values): print("saw", *values)
def fails(action, *args):
    try:
        action(*args)
    except OSError as error:
        show(type(error).__name__)

os.makedirs("out/run")
np.save("out/run/x.npy", np.arange(3)), np.savetxt("out/t.txt", [1, 2])
show(np.load("out/run/x.npy"), np.loadtxt("out/t.txt"), os.path.getsize("out/run/x.npy"))
logging.basicConfig(filename="real/a"), logging.warning("more")
show(Path("real/a").read_text().strip())
with tempfile.NamedTemporaryFile("w", dir="real", delete=False) as file:
    file.write("new")
os.replace(file.name, "real/b"), os.remove("real/c"), os.symlink("b", "real/latest")
show(sorted(os.listdir("real")), Path("real/latest").read_text(), os.path.exists("real/c"))
fails(open, "real/c"), fails(open, "absent/x", "w"), fails(open, "real/b", "x")
fails(os.mkdir, "real"), fails(os.rmdir, "real"), fails(os.remove, "real/deep")
with sqlite3.connect("real/db") as db:
    show(db.execute("insert into best values(1)").execute("select * from best").fetchall())
shutil.copytree("real/deep", "out/copy"), os.rename("real/deep", "out/moved")
with gzip.open("out/z.gz", "wt") as file, tarfile.open("out/all.tar", "w") as archive:
    file.write("z"), archive.add("out/moved")
show(sorted(glob.glob("**", recursive=True)), Path("out/moved/d").read_text())
model = tl.nn.Linear(2, 2)
tl.save({"n": tl.arange(3)}, "out/n"), tl.save_checkpoint("out/c", model=model, extra=7)
show(tl.load("out/n")["n"].tolist(), tl.load_checkpoint("out/c", model=model))
os.chdir("out/run")
show(Path("../../real/b").read_text(), os.listdir(), Path("../../job.py").exists())
os.chdir("../..")
shutil.rmtree("real"), os.mkdir("real"), shutil.rmtree("absent", ignore_errors=True)
show(os.listdir("real"), sorted(name for _, _, names in os.walk(".") for name in names))
with open(os.devnull, "w") as sink, multiprocessing.Lock(), tempfile.TemporaryDirectory():
    show(sink.name)
"""


def test_a_script_sees_its_writes_as_a_real_run_does(tree):
    dry, changed = run(tree, EVERYDAY, *DRY)
    assert dry.returncode == 0 and not changed, dry.stderr
    real = run_python("job.py", cwd=tree / "work")
    assert real.stdout.count("saw") == 15 and dry.stdout.startswith(real.stdout), real.stderr


@pytest.mark.slow
def test_a_denied_write_ends_the_script_with_a_report(tree):
    script = "import io, tensorlab as tl\ntl.ones(2, device='dry-run:l4')\nio.FileIO('new', 'w')"
    result, changed = run(tree, script, "--json", "r.json")
    assert (result.returncode, changed) == (1, {"work/r.json"})
    assert "may not write there" in result.stderr and "Traceback" not in result.stderr
    assert "The script failed: PermissionError at job.py:3" in result.stdout
    assert json.loads((tree / "work/r.json").read_text())["fits"] is None


@pytest.mark.slow
def test_a_guard_that_does_not_hold_is_refused(tree):
    inert = "from tensorlab.io.sandbox import guard; guard._restrict = lambda scratch: None\n"
    start = ("-c", inert + "from tensorlab.cli.main import main; main()")
    result, changed = run(tree, "print('ran')", *DRY, start=start)
    assert (result.returncode, result.stdout, changed) == (1, "", set())
    assert "could still change a file" in result.stderr and "--unguarded" in result.stderr


@pytest.mark.slow
def test_a_dry_run_that_starts_after_a_file_was_opened_is_refused(tree):
    script = "import tensorlab as tl\nlog = open('real/a', 'a')\n"
    result, changed = run(tree, script + "print(tl.ones(2, device='dry-run:l4'), file=log)")
    assert (result.returncode, changed) == (1, set())
    assert "is open for writing" in result.stderr and len(result.stderr.splitlines()) == 1


@pytest.mark.slow
def test_the_hub_cache_gains_only_true_downloads(tree):
    blobs = tree / "hub/models--a--b/blobs"
    blobs.mkdir(parents=True)
    (blobs / "old").write_text("real")
    good, bad = (hashlib.sha256(text).hexdigest() for text in (b"weights", b"other"))
    script = f"""\
import ctypes, os, pathlib
blobs = pathlib.Path(os.environ["HF_HUB_CACHE"], "models--a--b/blobs")
assert (blobs / "old").read_text() == "real"
ctypes.CDLL(None).truncate(bytes(blobs / "old"), 0)
for name in ("old", "{good}", "{bad}"):
    (blobs / name).write_text("weights")
"""
    result, changed = run(tree, script, *DRY)
    assert (result.returncode, changed) == (0, {f"hub/models--a--b/blobs/{good}"}), result.stderr


LARGE_SAVES = """\
import os
import numpy as np
import tensorlab as tl

model = tl.models.GPT(tl.models.GPTConfig(vocab_size=2**19, context=8, layers=1, heads=1, dim=64))
optimizer, ids = tl.optim.AdamW(model.parameters()), tl.arange(8)[None]
model(ids).sum().backward()
optimizer.step()

tl.save({"w": tl.ones((2**15, 2**15)), "ids": ids, "host": np.float32([2.5])}, "real/a")
print("saw", [(name, x.shape) for name, x in tl.load("real/a").items()])
print("saw", tl.load("real/a")["ids"].sum().item())
tl.save_checkpoint("real/b", model=model, optimizer=optimizer, extra={"epoch": 3})
print("saw", tl.load_checkpoint("real/b", model=model, optimizer=optimizer))
tl.models.save_pretrained(model, "out")
print("saw", tl.from_pretrained("out").config.vocab_size)
print("saw", max(map(os.path.getsize, ("real/a", "real/b", "out/model.safetensors"))) < 2**20)
tl.save({"data": np.ones(2**24 + 1, np.float32)}, "real/c")
print("saw", tl.load("real/c", device="numpy")["data"].min().item())
try:
    open("out/absent")
except OSError as error:
    print("saw", os.path.relpath(error.filename))
"""


@pytest.mark.slow
def test_a_large_save_loads_again_and_takes_no_room(tree):
    result, changed = run(tree, LARGE_SAVES, *DRY)
    assert (result.returncode, changed) == (0, set()), result.stderr
    assert [x[4:] for x in result.stdout.splitlines() if x.startswith("saw ")] == [
        "[('w', (32768, 32768)), ('ids', (1, 8)), ('host', (1,))]",
        *("28", "{'epoch': 3}", "524288", "True", "1.0", "out/absent"),
    ]


@pytest.mark.slow
def test_a_slip_in_the_script_is_not_blamed_on_the_guard(tree):
    result, _ = run(tree, "import tensorlab as tl\ntl.ones(4).absent", *DRY)
    assert "The script failed: AttributeError" in result.stdout and "C code" not in result.stdout
