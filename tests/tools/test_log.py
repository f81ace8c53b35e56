from tests.processes import run_python

STEP = "torch.nn.Conv2d(8, 8, 3, bias=False)(torch.randn(2, 8, 32, 32)).detach().numpy()"
# What eagerlayout.pth does in an installed package.
AUTOSTART = "import _eagerlayout_autostart; _eagerlayout_autostart.install(); import torch"
ON = {"EAGERLAYOUT": 1, "EAGERLAYOUT_FORCE": 1, "EAGERLAYOUT_CPU_KERNELS": 0, "EAGERLAYOUT_LOG": " On "}


def test_an_unedited_script_logs_its_report_at_exit():
    result = run_python(f"{AUTOSTART}\n{STEP}", **ON)
    assert result.stderr.count("eagerlayout: 1 convolution, 1 restore") == 1
    assert "<string>:2" in result.stderr
    assert not result.stdout


def test_the_programs_own_handlers_get_it():
    configure = "import logging, sys; logging.basicConfig(stream=sys.stdout)"
    result = run_python(f"{AUTOSTART}\n{configure}\n{STEP}", **ON)
    assert result.stdout.startswith("INFO:eagerlayout:eagerlayout: 1 convolution")
    assert "convolution" not in result.stderr


def test_a_job_that_never_exits_logs_too():
    script = f"""
        import logging, os, threading, torch, eagerlayout
        from eagerlayout.tools import log

        logged = threading.Event()
        logging.getLogger("eagerlayout").addFilter(lambda record: logged.set())
        os.environ["EAGERLAYOUT_LOG"], log.INTERVAL_SECONDS = "1", 0.01
        log.start_if_asked()
        with eagerlayout.enable():
            {STEP}
        os._exit(not logged.wait(60))
    """
    run_python(script, EAGERLAYOUT_FORCE=1)
