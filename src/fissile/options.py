"""The choices that a user makes, checked once."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

from fissile.errors import BudgetError, InputError
from fissile.runtime.pool import MOST_THREADS
from fissile.sizes import Budget, parse_budget
from fissile.system import usable_cores
from fissile.targets.cpu import CPU
from fissile.targets.cpu.machine import host

if TYPE_CHECKING:
    from fissile.passes.split import Split

AUTO = "auto"


@dataclass(frozen=True)
class Tuned:
    """What measuring chose instead of the cost model."""

    cache_scale: float = 1.0
    """Groups are planned for a cache of this times the real size."""
    kernels: Mapping[str, tuple[int, str]] = field(default_factory=dict)
    """By the name of a node's result: one of `Machine.variants`, and an offer for it."""


@dataclass(frozen=True)
class Options:
    threads: int = 1
    memory: Budget = None
    splits: tuple[Split, ...] = ()
    devices: tuple[str, ...] = (CPU,)
    hints: Mapping[str, str] = field(default_factory=dict)
    recompute: bool = True
    """Whether a plan may save memory by computing halos twice."""
    has_files: bool = True
    """Whether the program will run where it can open files, as a built one does not."""
    has_open_sizes: bool = False
    """Whether later calls may bring other image sizes or lengths, which get their own plans."""
    sharing: tuple[str, ...] = ()
    """The devices among which `split="auto"` has yet to share the work."""
    precision: str = "f32"
    tune: bool = False
    """Whether `tuned` has yet to be measured."""
    spill: Path | None = None
    """The folder for scratch files, in which a budget may keep whole tensors."""
    tuned: Tuned = field(default_factory=Tuned)
    remarks: tuple[str, ...] = ()
    """What was asked for but could not be done. They are added to the reason of each step."""

    @property
    def named_devices(self) -> list[str]:
        pieces = (name for cut in self.splits for name in cut.devices or ())
        return list(dict.fromkeys([*self.devices, *self.hints.values(), *pieces]))

    @staticmethod
    def checked(
        threads: object = None,
        memory: object = None,
        split: str | Split | Iterable[Split] | None = None,
        devices: str | Iterable[str] | None = None,
        hints: Mapping[str, str] | None = None,
        precision: str = "f32",
        tune: bool = False,
        spill: object = None,
    ) -> Options:
        if precision not in ("f32", "bf16"):
            raise InputError(f'precision is {precision!r}; it may be "f32" or "bf16"')
        if not isinstance(hints or {}, Mapping) or not all(
            isinstance(name, str) for hint in (hints or {}).items() for name in hint
        ):
            raise InputError(f"hints must map node names to devices, not be {hints!r}")
        options = Options(
            _threads(threads),
            parse_budget(memory),
            _splits(split),
            _devices(devices),
            dict(hints or {}),
            precision=precision,
            tune=bool(tune),
            spill=_spill(spill),
        )
        if options.named_devices == [CPU] and split != AUTO:
            return options
        from fissile.targets.registry import Setting, automatic_devices, open_target

        for device in options.named_devices:
            open_target(device, Setting(host()))
        if split == AUTO:
            found = options.devices if devices is not None else automatic_devices()
            return replace(options, sharing=tuple(dict.fromkeys(found)))
        return options


def _threads(threads: object) -> int:
    if threads is None:
        return min(usable_cores(), MOST_THREADS)
    if (
        isinstance(threads, bool)
        or not isinstance(threads, Integral)
        or not 1 <= int(threads) <= MOST_THREADS
    ):
        raise InputError(
            f"threads is {threads!r}; it must be a whole number from 1 to {MOST_THREADS}"
        )
    return int(threads)


def _spill(folder: object) -> Path | None:
    if folder is None:
        return None
    if not isinstance(folder, str | os.PathLike) or not os.path.isdir(folder):
        raise InputError(f"spill is {folder!r}; it must be a folder that exists")
    return Path(folder).absolute()


def _splits(split: str | Split | Iterable[Split] | None) -> tuple[Split, ...]:
    if split is None or split == AUTO:
        return ()
    from fissile.passes.split import parse_splits

    return parse_splits(split)


def _devices(devices: str | Iterable[str] | None) -> tuple[str, ...]:
    if devices is None:
        return (CPU,)
    names = devices.split(",") if isinstance(devices, str) else devices
    if not isinstance(names, Iterable) or not (found := tuple(str(name).strip() for name in names)):
        raise InputError(f"devices is {devices!r}; it must list names, such as {CPU!r}")
    return found


@contextmanager
def blaming_splits(options: Options) -> Iterator[None]:
    """Adds to a refused budget that the minimum is that of the graph as the user cut it."""
    try:
        yield
    except BudgetError as error:
        if not options.splits:
            raise
        advice = "a split can raise the minimum, so also try without --split"
        raise BudgetError(f"{error}\n  {advice}", error.minimum) from None
