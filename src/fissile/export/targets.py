"""The processors that `fissile build` writes for."""

from __future__ import annotations

from dataclasses import replace

from fissile.errors import InputError
from fissile.targets.cpu.machine import MACHINES, Machine, host

HOST = "host"


def machine_for(target: str) -> Machine:
    if target == HOST:
        # A process must ask the system before it may use AMX, and an object calls no system.
        # SVE would make the stack's size depend on the width of the processor's vectors.
        here = host()
        kept = [name for name in here.features.split(",") if not name.startswith("+amx")]
        if here.is_arm64:
            kept.append("-sve")
        return replace(here, features=",".join(kept))
    if target not in MACHINES:
        raise InputError(
            f"there is no target {target!r}\n  there are {', '.join([HOST, *MACHINES])}"
        )
    return MACHINES[target]


def has_threads(machine: Machine) -> bool:
    return not (machine.is_cortex_m or machine.is_wasm)
