"""Walks a jaxpr, and adds each of its equations to an ONNX graph."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from qfleet.policy.export import arithmetic, layout
from qfleet.policy.export.graph import Graph, Value, is_constant, is_fixed, unsupported
from qfleet.policy.export.rewrites import rewrite_of

_RULES = arithmetic.RULES | layout.RULES
# Primitives that only call another jaxpr, and the parameter that holds it.
_CALLS = {
    **dict.fromkeys(["jit", "pjit", "checkpoint", "remat2"], "jaxpr"),
    **dict.fromkeys(["closed_call", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr"),
    "custom_vjp_call_jaxpr": "fun_jaxpr",
}


def translate(
    graph: Graph, closed: Any, arguments: Sequence[Value], rewriting: tuple[str, ...] = ()
) -> list[Value]:
    """The results of a jaxpr, closed or not. It may be part of the `rewriting` of primitives."""
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
    values.update(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> Value:
        is_literal = isinstance(atom, Literal)
        return np.asarray(atom.val, layout.dtype_of(atom)) if is_literal else values[atom]

    for equation in _needed_equations(jaxpr):
        results = _apply(graph, equation, [read(atom) for atom in equation.invars], rewriting)
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _needed_equations(jaxpr: Any) -> list[JaxprEqn]:
    """Leaves out what no result depends on; it need not be translatable."""
    needed, equations = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
            equations.append(equation)
    return equations[::-1]


def _apply(
    graph: Graph, equation: JaxprEqn, inputs: list[Value], rewriting: tuple[str, ...]
) -> Sequence[Value]:
    primitive = equation.primitive
    if primitive.name in _CALLS:
        return translate(graph, equation.params[_CALLS[primitive.name]], inputs, rewriting)
    sizes = [size for output in equation.outvars for size in layout.shape_of(output)]
    if inputs and all(map(is_constant, inputs)) and all(map(is_fixed, sizes)):
        result = primitive.bind(*inputs, **equation.params)  # It depends on no observation.
    elif primitive.name not in rewriting and (rewrite := rewrite_of(equation)):
        shapes = [
            jax.ShapeDtypeStruct(layout.shape_of(x), layout.dtype_of(x)) for x in equation.invars
        ]
        rewritten = jax.make_jaxpr(functools.partial(rewrite, equation))(*shapes)
        [result] = translate(graph, rewritten, inputs, (*rewriting, primitive.name))
    elif primitive.name in _RULES:
        result = _RULES[primitive.name](graph, equation, *inputs)
    else:
        raise unsupported(f"the JAX primitive {primitive.name!r}")
    return result if primitive.multiple_results else [result]
