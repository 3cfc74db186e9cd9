"""Activations. Each is a function of one expression, which recurrent and fused ops use too."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from fissile.errors import ModelError
from fissile.formats.onnx.registry import rule
from fissile.formats.onnx.tracer import Tracer
from fissile.ir.graph import Value
from fissile.ir.op import require
from fissile.ir.types import FLOAT64
from fissile.ops.expression import Expr, Fn, call, select
from fissile.ops.formulas import erf_gelu, leaky, softplus, tanh_gelu

Activation: TypeAlias = Callable[..., Expr]

ACTIVATIONS: dict[str, Activation] = {
    "Sigmoid": partial(call, Fn.SIGMOID),
    "Tanh": partial(call, Fn.TANH),
}


def activation(op_type: str, domain: str = "") -> Callable[[Activation], Activation]:
    """Registers a rule that maps the function, and has its keyword arguments as attributes."""

    def register(function: Activation) -> Activation:
        def apply(b: Tracer, x: Value, **attributes: object) -> Value:
            if x.dtype.kind not in ("iuf" if op_type in ("Relu", "Shrink") else "f"):
                raise ModelError(f"it cannot take {x.dtype}")
            return b.map(partial(function, **attributes), x)

        signature = inspect.signature(function)
        tracer = inspect.Parameter("b", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        parameters = [tracer, *signature.parameters.values()]
        apply.__dict__["__signature__"] = signature.replace(parameters=parameters)
        rule(op_type, domain=domain)(apply)
        ACTIVATIONS[op_type] = function
        return function

    return register


def attribute_names(function: Activation) -> list[str]:
    """In the order in which ops that embed an activation list their values."""
    return list(getattr(function, "__kwdefaults__", None) or ())


@activation("Relu")
def relu(x: Expr) -> Expr:
    return x.clip(0)


@activation("LeakyRelu")
def leaky_relu(x: Expr, *, alpha: float = 0.01) -> Expr:
    return leaky(x, alpha)


@rule("PRelu")
def parametric_relu(b: Tracer, x: Value, slope: Value) -> Value:
    if b.opset < 7 and slope.rank == 1:  # Before broadcasting, there was a slope for each channel.
        slope = b.reshape(slope, (-1, *[1] * (x.rank - 2)))
    return b.map(leaky, x, slope)


@activation("ThresholdedRelu")
def thresholded_relu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return select(x > alpha, x, 0)


@activation("Elu")
def elu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return select(x < 0, (call(Fn.EXP, x) - 1) * alpha, x)


@activation("Selu")
def selu(x: Expr, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Expr:
    return elu(x, alpha=alpha) * gamma


@activation("Celu")
def celu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return x.clip(0) + ((call(Fn.EXP, x / alpha) - 1) * alpha).clip(None, 0)


@activation("HardSigmoid")
def hard_sigmoid(x: Expr, *, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return (x * alpha + beta).clip(0, 1)


@activation("HardSwish")
def hard_swish(x: Expr) -> Expr:
    return x * hard_sigmoid(x, alpha=1 / 6)


@activation("Swish")
def swish(x: Expr, *, alpha: float = 1.0) -> Expr:
    return x * call(Fn.SIGMOID, x if alpha == 1 else x * alpha)


@activation("Softplus")
def soft_plus(x: Expr) -> Expr:
    return softplus(x)


@activation("Softsign")
def softsign(x: Expr) -> Expr:
    return x / (call(Fn.ABS, x) + 1)


@activation("Mish")
def mish(x: Expr) -> Expr:
    return x * call(Fn.TANH, softplus(x))


@activation("Gelu")
def gelu(x: Expr, *, approximate: str = "none") -> Expr:
    require(approximate in ("none", "tanh"), f"{approximate!r} is not an approximation")
    return erf_gelu(x) if approximate == "none" else tanh_gelu(x)


@activation("Shrink")
def shrink(x: Expr, *, bias: float = 0.0, lambd: float = 0.5) -> Expr:
    v = x if x.dtype.kind == "f" else x.cast(FLOAT64)
    return select(v < -lambd, v + bias, select(v > lambd, v - bias, 0)).cast(x.dtype)
