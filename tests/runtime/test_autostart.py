"""`EAGERLAYOUT=1`. Most tests use stand-ins for torch and the package, so that each process is quick."""

import shutil
import sys
import textwrap

import pytest

from eagerlayout.config import settings
from tests.processes import REPOSITORY, run, run_python

PACKAGE = """
import threading
import _eagerlayout_threads
import torch

assert torch.complete
state = threading.local()
left = []

def enter():
    state.depth = depth() + 1
    return lambda: left.append(threading.current_thread().name)

def set_enabled(enabled):
    _eagerlayout_threads.cover(enter)

def depth():
    return getattr(state, "depth", 0)
"""


@pytest.fixture
def site(tmp_path):
    """A folder whose eagerlayout.pth is read while Python starts, twice, as in many virtual environments."""
    for name in ("eagerlayout.pth", "_eagerlayout_autostart.py", "_eagerlayout_threads.py"):
        shutil.copy(REPOSITORY / name, tmp_path)
    (tmp_path / "sitecustomize.py").write_text("import site\n" + f"site.addsitedir({str(tmp_path)!r})\n" * 2)
    return tmp_path


@pytest.fixture
def python(site):
    (site / "torch").mkdir()
    (site / "torch/__init__.py").write_text("from torch import nn\ncomplete = True\n")
    (site / "torch/nn.py").touch()
    (site / "eagerlayout/config").mkdir(parents=True)
    (site / "eagerlayout/__init__.py").write_text(PACKAGE)
    (site / "eagerlayout/config/op_names.py").touch()
    shutil.copy(settings.__file__, site / "eagerlayout/config")

    def python(script, *options, value="1"):
        return run_python(script, *options, cwd=site, PYTHONPATH=site, EAGERLAYOUT=value)

    return python


def test_unset_imports_nothing(python):
    python("import sys, torch; assert not [name for name in sys.modules if 'eagerlayout' in name]", value="")


@pytest.mark.parametrize("value", [*settings._FALSE, " OFF "])
def test_off_leaves_the_process_alone(python, value):
    script = """
        import sys, threading, torch
        assert "eagerlayout" not in sys.modules
        assert not hasattr(threading.Thread.start, "__wrapped__")
    """
    python(script, value=value)


@pytest.mark.parametrize("value", ["1", " True ", "ON"])
def test_importing_torch_is_enough(python, value):
    assert (
        python("import sys, torch; assert sys.modules['eagerlayout'].depth() == 1", value=value).stderr == ""
    )


@pytest.mark.parametrize(
    "first",
    [
        "import torch.nn",
        "import eagerlayout",
        "from eagerlayout.config import settings",
        "__import__('torch')",
    ],
)
def test_any_import_order_enters_once(python, first):
    assert python(f"{first}; import eagerlayout, torch; assert eagerlayout.depth() == 1").stderr == ""


def test_process_that_never_imports_torch_does_not_get_it(python):
    python("""
        import importlib.util, sys, threading
        assert importlib.util.find_spec("torch").loader.is_package("torch")
        threading.Thread().start()
        assert "torch" not in sys.modules and "eagerlayout" not in sys.modules
    """)


def test_import_machinery_is_left_as_it_was(python):
    python("""
        import importlib.machinery, sys, torch
        assert type(torch.__loader__) is type(torch.__spec__.loader) is importlib.machinery.SourceFileLoader
        assert "eagerlayout" not in repr(sys.meta_path)
    """)


def test_later_threads_enter_and_leave(python):
    python("""
        import threading, torch, eagerlayout
        from concurrent.futures import ThreadPoolExecutor
        depths = {}

        def record():
            depths[threading.current_thread().name] = eagerlayout.depth()

        class Subclass(threading.Thread):
            def run(self):
                record()

        ours = threading.Thread(target=record, name="eagerlayout-compile")
        for thread in (threading.Thread(target=record, name="plain"), Subclass(name="subclass"), ours):
            thread.start()
            thread.join()
            assert "run" not in vars(thread)
        assert depths == {"plain": 1, "subclass": 1, "eagerlayout-compile": 0}
        assert eagerlayout.left == ["plain", "subclass"]
        assert ThreadPoolExecutor().submit(eagerlayout.depth).result() == 1
    """)


def test_exception_in_a_thread_is_reported_as_usual(python):
    script = "import threading, torch; threading.Thread(target=lambda: 1 / 0).start()"
    assert python(script).stderr.rstrip().endswith("ZeroDivisionError: division by zero")


@pytest.mark.parametrize("module", ["torch", "eagerlayout"])
def test_first_import_on_another_thread(python, module):
    python(f"""
        import sys, threading
        depths = []

        def work():
            import {module}
            depths.append(sys.modules["eagerlayout"].depth())

        thread = threading.Thread(target=work, name="importer")
        thread.start()
        thread.join()
        import eagerlayout
        assert depths == [1] and eagerlayout.left == ["importer"]
        assert eagerlayout.depth() == 1
    """)


def test_main_thread_leaves_at_exit(python):
    script = "import atexit; atexit.register(lambda: print(eagerlayout.left)); import eagerlayout"
    assert python(script).stdout == "['MainThread']\n"


@pytest.mark.parametrize("options", [(), ("-W", "error")])
def test_bad_value_warns_and_runs_as_stock(python, options):
    result = python("import torch, eagerlayout; assert eagerlayout.depth() == 0", *options, value="maybe")
    assert "EAGERLAYOUT='maybe'" in result.stderr


@pytest.mark.parametrize(
    "fault", ["raise ImportError('planted')", "def set_enabled(_): raise OSError('planted')"]
)
def test_broken_package_does_not_stop_the_program(python, site, fault):
    (site / "eagerlayout/__init__.py").write_text(fault)
    result = python("import threading, torch; threading.Thread(target=print, args=['ran']).start()")
    assert result.stdout == "ran\n"
    assert result.stderr.count("planted") == 1


def test_failed_import_of_torch_raises_as_usual_and_can_be_retried(python, site):
    (site / "torch/nn.py").write_text("import sys; sys.ready")
    python("""
        import sys
        try:
            import torch
        except AttributeError:
            assert "eagerlayout" not in sys.modules
            sys.ready = True
        import torch
        assert sys.ready and sys.modules["eagerlayout"].depth() == 1
    """)


@pytest.mark.parametrize(("module", "depth"), [("eagerlayout", "0"), ("train", "1")])
def test_only_our_own_command_line_is_exempt(python, site, module, depth):
    for name in ("eagerlayout/__main__.py", "train.py"):
        (site / name).write_text("import eagerlayout; print(eagerlayout.depth())")
    result = run(sys.executable, "-m", module, "-m", "eagerlayout", cwd=site, PYTHONPATH=site, EAGERLAYOUT=1)
    assert result.stdout.strip() == depth


def test_torch_first_imported_in_a_task_covers_the_other_tasks_and_callbacks(site):
    script = """
        import asyncio, sys
        hidden = []

        def convolve():
            import torch
            eagerlayout = sys.modules["eagerlayout"]
            eagerlayout.reset_stats()
            torch.nn.Conv2d(8, 8, 3)(torch.randn(2, 8, 6, 6)).sum().item()
            hidden.append(eagerlayout.stats().hidden_convs > 0)

        async def work():
            convolve()

        async def opt_out():
            with sys.modules["eagerlayout"].disable():
                await asyncio.sleep(0)
                convolve()

        async def main():
            await asyncio.create_task(work())
            tasks = asyncio.gather(opt_out(), work())
            asyncio.get_running_loop().call_soon(convolve)
            await tasks

        asyncio.run(main())
        convolve()
        assert hidden == [True, True, True, False, True], hidden
    """
    run_python(script, PYTHONPATH=f"{site}:{REPOSITORY}", EAGERLAYOUT=1, EAGERLAYOUT_FORCE=1)


@pytest.mark.parametrize("first", ["convolve()", "on_a_thread(convolve)"])
def test_real_convolutions_run_hidden_on_every_thread(site, first):
    script = textwrap.dedent(f"""
        import sys, threading
        hidden = []

        def convolve():
            import torch
            eagerlayout = sys.modules["eagerlayout"]
            eagerlayout.reset_stats()
            torch.nn.Conv2d(8, 8, 3)(torch.randn(2, 8, 6, 6)).sum().item()
            hidden.append(eagerlayout.stats().hidden_convs > 0)

        def on_a_thread(function):
            thread = threading.Thread(target=function)
            thread.start()
            thread.join()

        {first}
        convolve()
        on_a_thread(convolve)
        assert hidden == [True] * 3, hidden
    """)
    result = run_python(script, PYTHONPATH=f"{site}:{REPOSITORY}", EAGERLAYOUT=1, EAGERLAYOUT_FORCE=1)
    assert "Traceback" not in result.stderr
