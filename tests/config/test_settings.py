import dataclasses
import os
import warnings

import pytest
import torch

from eagerlayout.config import settings
from eagerlayout.config.settings import Settings, flag

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    monkeypatch.setattr(settings, "_reported", set())
    for name in list(os.environ):
        if name.startswith("EAGERLAYOUT"):
            monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("text", "expected"),
    [(text, True) for text in ("1", "true", "ON", " Yes ")]
    + [(text, False) for text in ("0", "False", "off\n", " NO")]
    + [(text, None) for text in ("", "  ")],
)
def test_flag_reads_what_people_type(monkeypatch, text, expected):
    monkeypatch.setenv("EAGERLAYOUT", text)
    assert flag("EAGERLAYOUT") is expected


def test_unset_flag_gives_the_default():
    assert flag("EAGERLAYOUT") is None
    assert flag("EAGERLAYOUT", True) is True


def test_bad_flag_warns_once_and_gives_the_default(monkeypatch):
    monkeypatch.setenv("EAGERLAYOUT_FUSION", "maybe")
    with pytest.warns(RuntimeWarning, match="EAGERLAYOUT_FUSION='maybe'"):
        assert flag("EAGERLAYOUT_FUSION", True) is True
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert Settings.from_environment() == Settings()


@pytest.mark.parametrize("name", ["layout", "fusion", "folding", "launch_thread", "exact", "force"])
def test_each_variable_flips_its_own_switch(monkeypatch, name):
    flipped = not getattr(Settings(), name)
    monkeypatch.setenv(f"EAGERLAYOUT_{name.upper()}", str(flipped))
    assert Settings.from_environment() == Settings(**{name: flipped})


def test_skip_variable_keeps_the_good_names(monkeypatch):
    monkeypatch.setenv("EAGERLAYOUT_SKIP", " add, aten.mul.Tensor  re/lu,,")
    with pytest.warns(RuntimeWarning, match="re/lu"):
        assert Settings.from_environment().skip == {"aten::add", "aten::mul.Tensor"}


def test_skip_variable_warns_of_a_misspelt_name(monkeypatch):
    monkeypatch.setenv("EAGERLAYOUT_SKIP", "layernorm conv2d later::op")
    with pytest.warns(RuntimeWarning, match="'layernorm'.*nearest is 'layer_norm'.*EAGERLAYOUT_SKIP"):
        assert Settings.from_environment().skip == {"aten::conv2d", "later::op"}


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("sofmax", "softmax"),
        ("Conv2d", "conv2d"),
        ("F.cross_entropi", "cross_entropy"),
        ("aten::geluu", "gelu"),
        ("add.Tensr", "add.Tensor"),
    ],
)
def test_unknown_op_is_refused_with_the_nearest_name(name, nearest):
    with pytest.raises(ValueError, match=f"'{name}'.*nearest is '{nearest}'"):
        Settings().updated(skip=name)


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("F.cross_entropy", "cross_entropy_loss"),
        ("torch.nn.functional.max_pool2d", "max_pool2d_with_indices"),
        ("torch.linalg.norm", "linalg_norm"),
        ("torch.norm", "linalg_vector_norm"),
        ("Tensor.half", "to"),
    ],
)
def test_function_names_the_ops_that_it_calls(name, op):
    assert Settings().updated(skip=name).skips(f"aten::{op}", "")


def test_in_place_op_is_covered_only_by_a_function_that_can_call_it():
    assert not Settings().updated(skip="add").skips("aten::add_", "Tensor")
    assert not Settings().updated(skip="aten::relu").skips("aten::relu_", "")
    assert Settings().updated(skip="relu").skips("aten::relu_", "")


def test_settings_are_frozen_and_hashable():
    assert len({Settings().updated(skip="add"), Settings().updated(skip=[aten.add]), Settings()}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        Settings().layout = False


def test_updated_changes_only_what_is_given():
    before = Settings(force=True, layout=False, skip=frozenset({"aten::add"}))
    assert before.updated(fusion=False, layout=None) == dataclasses.replace(before, fusion=False)
    assert before.updated(skip=()).skip == frozenset()


def test_unknown_option_lists_the_valid_ones():
    with pytest.raises(TypeError, match=r"'fuse'.*layout, fusion, folding, launch_thread, exact, skip"):
        Settings().updated(fuse=False)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"layout": "off"}, TypeError),
        ({"exact": 1}, TypeError),
        ({"skip": True}, TypeError),
        ({"skip": b"add"}, TypeError),
        ({"skip": [torch.add]}, TypeError),
        ({"skip": "aten:add"}, ValueError),
    ],
)
def test_wrong_value_names_the_option(options, error):
    with pytest.raises(error, match=next(iter(options))):
        Settings().updated(**options)


@pytest.mark.parametrize(
    "op",
    ["add", "aten.add", "aten::add", "torch.add", "torch.ops.aten.add", aten.add, ["sub", "add"]],
    ids=str,
)
def test_skipping_an_op_skips_every_overload(op):
    chosen = Settings().updated(skip=op)
    assert chosen.skips("aten::add", "Tensor")
    assert chosen.skips("aten::add", "Scalar")
    assert not chosen.skips("aten::addmm", "")
    assert not chosen.skips("custom::add", "")


@pytest.mark.parametrize(
    "op", ["add.Tensor", "aten.add.Tensor", "aten::add.Tensor", aten.add.Tensor], ids=str
)
def test_skipping_an_overload_leaves_the_others(op):
    chosen = Settings().updated(skip=op)
    assert chosen.skips("aten::add", "Tensor")
    assert not chosen.skips("aten::add", "Scalar")


@pytest.mark.parametrize("op", ["relu.default", aten.relu.default], ids=str)
def test_default_overload_has_two_spellings(op):
    chosen = Settings().updated(skip=op)
    assert chosen.skips("aten::relu", "")
    assert chosen.skips("aten::relu", "default")
    assert not chosen.skips("aten::relu", "out")


@pytest.mark.parametrize("op", ["custom::op", "torch.ops.custom.op"])
def test_other_namespaces(op):
    assert Settings().updated(skip=op).skips("custom::op", "")
