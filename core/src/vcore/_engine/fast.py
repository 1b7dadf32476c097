"""Turns `fast=True` into the options that the installed components offer on this device."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from vcore._engine.options import LoadOptions
from vcore._engine.registry import describe, make, registry
from vcore._engine.resolve import Components
from vcore.options import Configurable
from vcore.runtime import Runtime

log = logging.getLogger("vcore")

Offers = Iterator[tuple[str, Any, Mapping[str, Any]]]


def _offers(kind: str, runtime: Runtime) -> Offers:
    """The name, class and options of each installed component that has something for this device."""
    for name in registry().claims(kind):
        try:
            component = registry().load(kind, name)
            if (offer := component.fast(runtime)) is not None:
                yield name, component, offer
        except Exception as error:  # One broken plugin must not stop the others.
            log.warning(f"fast leaves out the {kind} {name}: {describe(error)}")


def _model(exact: Components) -> Mapping[str, Any]:
    offer, unused = exact.model.fast(exact.runtime) or {}, ("decoder_",) if exact.options.decoder else ()
    return {"model_options": {name: value for name, value in offer.items() if not name.startswith(unused)}}


def _attention(exact: Components) -> Mapping[str, Any]:
    options, case = exact.options, exact.case(exact.defaults.typical())
    own = exact.backend.options.model_dump(exclude_unset=True)
    # Without its kernels, low-bit attention is only simulated, which is slower than exact attention.
    if not isinstance(options.attention, str | None) or own.get("kernel") == "torch":
        return {}
    for name, kind, offer in _offers("attention backend", exact.runtime):
        stands_in = options.attention is None and kind.replaces == exact.attention
        if name == exact.attention or (stands_in and own.keys() <= kind.options_type.model_fields.keys()):
            backend = make("attention backend", name, {**own, **offer, **(options.attention_options or {})})
            # An obstacle that the exact backend shares is the default size's, and the request may have another.
            if (why := backend.unsupported(case)) in (None, exact.backend.unsupported(case)):
                return {**({} if name == exact.attention else {"attention": name}), "attention_options": offer}
            log.warning(f"fast leaves the attention as it is: for {name}, {why}")
    return {}


def _quantiser(exact: Components) -> Mapping[str, Any]:
    options = exact.options
    # A quantiser may be among the user's transforms too, and weights must not be rounded twice.
    taken = options.quantize or any(
        x.fast.__code__ is not Configurable.fast.__code__ for x in exact.transforms.values()
    )
    for name, kind, offer in _offers("transform", exact.runtime):
        if name == options.quantize:
            return {"quantize_options": offer}
        fits = not taken and (kind.shardable or options.placement != "sharded")
        if fits and not make("transform", name, offer).unsupported(exact.runtime):
            return {"quantize": name, "quantize_options": offer}
    return {}


def fast_options(exact: Components) -> tuple[LoadOptions, dict[str, Any]]:
    """The user's options over the fast ones, and what those turned on, under the names that `--set` takes."""
    changes, turned_on = dict[str, Any](), dict[str, Any]()
    for name, offer in {**_attention(exact), **_quantiser(exact), **_model(exact)}.items():
        if isinstance(offer, str):
            changes[name] = turned_on[name] = offer
        else:
            given, group = getattr(exact.options, name) or {}, name.removesuffix("_options")
            changes[name] = {**offer, **given}
            turned_on |= {f"{group}.{option}": value for option, value in offer.items() if option not in given}
    if turned_on:
        log.info(f"fast: {turned_on}")
    else:
        log.warning(
            f"fast turns nothing on: no installed plugin offers a low-bit option for {exact.runtime.device} in "
            f"{str(exact.runtime.dtype).removeprefix('torch.')} that these settings leave open"
        )
    return exact.options.model_copy(update=changes), turned_on
