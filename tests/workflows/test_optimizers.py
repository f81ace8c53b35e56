"""Training loops: optimizers, loss scaling, clipping, accumulation and averaging."""

import pytest
import torch
from torch.optim import swa_utils

from tests.networks import classifier, images, loss_of
from tests.support import CLOSE, HALF, check

OPTIMISED = {"hidden_convs": bool, "launches": bool}
# Adam divides a gradient by its own size, which a small epsilon would let turn rounding into a whole step.
OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
    "adamw": (torch.optim.AdamW, {"lr": 0.01, "eps": 1e-3}),
}


def train(model, optimizer, device, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model, device).backward()
        optimizer.step()


@pytest.mark.parametrize("form", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(device, name, form):
    kind, options = OPTIMIZERS[name]

    def program():
        model = classifier(device)
        optimizer = kind(model.parameters(), **options, **form)
        train(model, optimizer, device)
        return model.state_dict(), optimizer.state_dict()["state"]

    check(program, expect=OPTIMISED, tolerance=CLOSE, repeats=1)


def test_optimizer_that_flattens_gradients_and_calls_a_closure(device):
    def program():
        model, x = classifier(device), images(device)
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2)

        def closure():
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            return loss

        return optimizer.step(closure), model.state_dict()

    check(program, expect=OPTIMISED, tolerance=CLOSE, repeats=1)


@pytest.mark.parametrize("fused", [False, True], ids=["foreach", "fused"])
def test_grad_scaler_skips_the_steps_that_overflow(device, fused):
    def program():
        model = classifier(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=fused)
        scaler, scales = torch.amp.GradScaler(device, 2.0**30, backoff_factor=2.0**-20), []
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = loss_of(model, device)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [2.0**10] * 3
        return loss, model.state_dict()

    check(program, expect=OPTIMISED, tolerance=HALF, repeats=1)


@pytest.mark.parametrize("foreach", [False, True])
def test_accumulated_gradients_are_clipped(device, foreach):
    def program():
        model = classifier(device)
        loss_of(model, device).backward()
        model.zero_grad(set_to_none=False)
        for _ in range(2):
            (loss_of(model, device) / 2).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=foreach)
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.01, foreach=foreach)
        return norm, [parameter.grad for parameter in model.parameters()]

    check(program, expect=OPTIMISED, tolerance=CLOSE, repeats=1)


def test_moving_average_is_evaluated_between_steps(device):
    def program():
        model, scores = classifier(device), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5)).eval()
        for _ in range(3):
            train(model, optimizer, device, steps=1)
            average.update_parameters(model)
            with torch.no_grad():
                scores.append(average(images(device)))
        return scores

    check(program, expect={**OPTIMISED, "folds": bool}, tolerance=CLOSE, repeats=1)


def test_parameters_that_are_views_of_one_flat_buffer(device):
    def program():
        model = classifier(device)
        flat = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        torch.nn.utils.vector_to_parameters(flat, model.parameters())
        for _ in range(2):
            model.zero_grad()
            loss_of(model, device).backward()
            flat -= torch.cat([parameter.grad.view(-1) for parameter in model.parameters()])
        return flat, model.state_dict()

    check(program, expect=OPTIMISED, tolerance=CLOSE, repeats=1)


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
def test_parametrised_weight(device, name):
    def program():
        model = classifier(device)
        getattr(torch.nn.utils.parametrizations, name)(model[0])
        train(model, torch.optim.SGD(model.parameters(), lr=0.1), device)
        with torch.no_grad():
            return model.eval()(images(device)), model.state_dict()

    check(program, expect=OPTIMISED, tolerance=CLOSE, repeats=1)
