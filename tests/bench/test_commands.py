"""Each benchmark runs end to end at a small size. Nothing here depends on how fast."""

import json

import pytest

from bench import __main__ as models
from bench import optimizers, paired
from bench.conv_sweep import __main__ as conv_sweep
from bench.dynamic import __main__ as dynamic
from bench.jobs import __main__ as jobs
from bench.kernels import __main__ as kernels


@pytest.fixture
def results_path(tmp_path):
    return tmp_path / "results.json"


@pytest.fixture
def run(results_path):
    def run(command, arguments):
        common = ["--small", "--device", "cpu", "--workers", "1", "--json", str(results_path)]
        assert command.main([*common, *arguments.split()]) == 0
        return json.loads(results_path.read_text())["results"]

    return run


def test_models_and_their_chart(run, results_path, capsys):
    records = run(models, "--models mlp --variants eagerlayout --seconds 0.01")

    assert "GEOMEAN train" in capsys.readouterr().out
    assert [(record["variant"], record["mode"]) for record in records] == [
        (variant, mode) for variant in ("eager", "eagerlayout") for mode in ("train", "infer")
    ]
    training = records[2]
    assert training["output_error"] < 1e-5 and training["gradient_error"] < 1e-5
    assert training["strides_match"]
    assert training["counters"]["plans_built"] == 0

    pytest.importorskip("matplotlib")
    from bench import chart

    image = results_path.with_suffix(".svg")
    assert chart.main([str(results_path), str(image)]) == 0
    assert "geometric mean" in image.read_text()


def test_jobs(run, capsys):
    _, ours, graphs = run(jobs, "--jobs unet3d --variants eagerlayout compile-graphs --seconds 0.01")

    assert ours["step_ms"] > 0 and ours["output_error"] < 1e-4
    assert f"n/a: unet3d compile-graphs: {graphs['not_applicable']}" in capsys.readouterr().out


def test_kernels(run):
    _, record = run(kernels, "--blocks gelu_8_ops")

    forward, both = record["passes"]["forward"], record["passes"]["with_backward"]
    assert forward["bytes"] / 2 == both["bytes"] / 5
    assert both["error"] < 1e-5


def test_optimizers(run, capsys):
    records = run(optimizers, "--models gpt2")

    assert [record["step"] for record in records] == ["eager", "fused", "eagerlayout"]
    assert all(record["step_ms"] > 0 for record in records)
    assert "gpt2 eagerlayout" in capsys.readouterr().out


def test_conv_sweep(run):
    (record,) = run(conv_sweep, "--only x2")

    assert [point["size"] for point in record["points"]] == ["small", "large"]


@pytest.mark.slow
def test_dynamic(run):
    sweep, *races = run(dynamic, "--jobs multi_scale,image_sizes --variants eagerlayout --steps 2 --sizes 3")

    assert len(sweep["kernels_compiled"]) == 3
    assert [len(race["elapsed_s"]) for race in races] == [2, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--models resnet51", "expected torchvision:NAME"),
        ("--variants eager,jit", "got 'jit'"),
        ("--batch 0", "expected a positive number"),
        ("--device cpu --profile", "needs --device cuda"),
        ("--models gpt2_generation --modes train", "none of these models"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit):
        models.main(arguments.split())

    assert message in capsys.readouterr().err


def test_paired(run, capsys):
    (record,) = run(paired, "--models mlp --variants eagerlayout --seconds 0.01 --busy 1")
    speedup, host_ratio = record["speedups"]["eagerlayout"], record["host_ratios"]["eagerlayout"]
    assert speedup > 0 and host_ratio > 0
    assert capsys.readouterr().out.split()[-2:] == [f"{speedup:.2f}", f"{host_ratio:.2f}"]


def test_paired_takes_the_models_and_the_variants_that_run_in_the_mode(run):
    records = run(paired, "--suite overhead --modes train --variants folded eagerlayout --seconds 0.01")
    assert [(each["model"], list(each["speedups"])) for each in records] == [
        ("mlp", ["eagerlayout"]),
        ("deep_mlp", ["eagerlayout"]),
        ("lstm", ["eagerlayout"]),
    ]
