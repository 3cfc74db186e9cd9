"""`Machine` describes a processor to the kernels, which never look at the host themselves."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from functools import cache, cached_property

from fissile import system
from fissile.errors import InputError
from fissile.ir.types import DType

KIB = 1024


@dataclass(frozen=True)
class Machine:
    """A processor: its LLVM target, its vector registers and its caches."""

    triple: str
    cpu: str
    features: str
    """The instruction sets as LLVM takes them: "+avx2,+fma"."""
    vector_bytes: int
    """The size of a vector register, or 4 where there are none."""
    registers: int
    """How many vector registers a kernel may use."""
    pointer_bits: int = 64
    l1: int = 32 * KIB
    l2: int = 512 * KIB
    """The bytes of L2 cache that one core has to itself."""
    integer_intrinsics: bool = True
    """False if the integer intrinsics were seen to disagree with the portable code here."""
    integer_multipliers: int = 2
    """How many vectors of integers a core multiplies in a cycle."""

    @cached_property
    def _enabled(self) -> frozenset[str]:
        return frozenset(name[1:] for name in self.features.split(",") if name.startswith("+"))

    def has(self, feature: str) -> bool:
        return feature in self._enabled

    def trusts(self, feature: str) -> bool:
        """Whether the integer kernels may use this feature's intrinsics."""
        return self.integer_intrinsics and self.has(feature)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm64(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_cortex_m(self) -> bool:
        return self.triple.startswith("thumb")

    @property
    def is_arm32(self) -> bool:
        return self.is_cortex_m or self.triple.startswith("armv7")

    @property
    def is_bare_metal(self) -> bool:
        """Whether its code runs with no operating system, on one core and at a fixed address."""
        return "-none-" in self.triple

    @property
    def has_threads(self) -> bool:
        return not (self.is_bare_metal or self.is_wasm)

    @property
    def has_fpu(self) -> bool:
        """If not, the compiler's helpers do its float arithmetic."""
        return not self.is_bare_metal or self.has("vfp4d16sp") or self.has("mve.fp")

    @property
    def is_microcontroller(self) -> bool:
        """Whether it lacks data caches, so that small code and little memory matter most."""
        return self.l2 == 0

    @property
    def is_wasm(self) -> bool:
        return self.triple.startswith("wasm")

    @property
    def is_windows(self) -> bool:
        return "-windows" in self.triple or "-win32" in self.triple

    @property
    def writes_elf(self) -> bool:
        is_other = self.is_windows or self.is_wasm or "-apple-" in self.triple
        return self.triple.endswith("-elf") or not is_other

    @property
    def has_masks(self) -> bool:
        """Whether part of a vector loads and stores as cheaply as all of it."""
        return self.has("avx512bw")

    @property
    def converts_float16(self) -> bool:
        """Whether it has instructions that convert between float16 and float32."""
        return self.is_arm64 or self.has("f16c")

    @property
    def has_quick_bf16(self) -> bool:
        """Whether `vdpbf16ps` outruns float32, as on AMD's processors, which alone have SSE4a."""
        return self.has("avx512bf16") and self.has("sse4a") and self.lanes == 16

    @property
    def lanes(self) -> int:
        """How many 32-bit elements a vector holds."""
        return self.vector_bytes // 4

    def variants(self) -> list[Machine]:
        """This machine, then descriptions that lead to other code which runs on it too."""
        caches = [replace(self, l2=l2) for l2 in (2 * self.l2, self.l2 // 4)]
        return [
            self,
            *caches,
            replace(self, registers=self.registers * 13 // 16),
            replace(self, l1=0),
        ]

    def lanes_of(self, dtype: DType) -> int:
        return max(self.vector_bytes // dtype.itemsize, 1)


_SSE = "+sse2,+sse3,+ssse3,+sse4.1,+sse4.2"
_AVX2 = f"{_SSE},+avx,+avx2,+fma,+f16c,+bmi,+bmi2"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
# LLVM calls the `__aeabi_` helpers, whose convention all runtimes share, only if the triple has a
# vendor. The "gnu" keeps memcpy and memset plain, as libgcc lacks their `__aeabi_` forms.
_SOFT, _HARD = "-unknown-none-gnueabi", "-unknown-none-gnueabihf"
_ARMV7 = "armv7a-unknown-linux-gnueabihf"
_WINDOWS, _APPLE = "x86_64-pc-windows-msvc", "arm64-apple-macos11"
_RISCV, _RV64GC = "riscv64-unknown-linux-gnu", "+m,+a,+f,+d,+c"
_WASM = "+simd128,+sign-ext,+nontrapping-fptoint"

MACHINES = {
    "x86-64-v2": Machine(_X86, "x86-64-v2", _SSE, 16, 16),
    "x86-64-v3": Machine(_X86, "x86-64-v3", _AVX2, 32, 16),
    "x86-64-v4": Machine(_X86, "x86-64-v4", _AVX512, 64, 32, l2=1024 * KIB),
    "x86-64-windows": Machine(_WINDOWS, "x86-64-v3", _AVX2, 32, 16),
    "aarch64": Machine(_ARM, "generic", "+neon", 16, 32),
    "aarch64-dotprod": Machine(_ARM, "generic", "+neon,+dotprod", 16, 32),
    "aarch64-apple": Machine(_APPLE, "apple-m1", "+neon,+dotprod", 16, 32),
    "armv7": Machine(_ARMV7, "generic", "+vfp3,+neon", 16, 16, 32),
    "riscv32": Machine("riscv32-unknown-none-elf", "generic-rv32", "+m,+c", 4, 20, 32, 0, 0),
    "riscv64": Machine(_RISCV, "generic-rv64", _RV64GC, 4, 28),
    "riscv64-v": Machine(_RISCV, "generic-rv64", f"{_RV64GC},+v,+zvl128b", 16, 28),
    # Browsers on x86 have 16 registers, and keep some for themselves.
    "wasm32": Machine("wasm32-unknown-unknown", "mvp", _WASM, 16, 14, 32),
    "cortex-m0": Machine(f"thumbv6m{_SOFT}", "cortex-m0", "+strict-align", 4, 6, 32, 0, 0),
    "cortex-m3": Machine(f"thumbv7m{_SOFT}", "cortex-m3", "+hwdiv", 4, 10, 32, 0, 0),
    "cortex-m4": Machine(f"thumbv7em{_HARD}", "cortex-m4", "+dsp,+vfp4d16sp", 4, 24, 32, 0, 0),
    "cortex-m55": Machine(f"thumbv8.1m.main{_HARD}", "cortex-m55", "+mve.fp", 16, 8, 32, 0, 0),
}

M4_WITHOUT_FPU = replace(MACHINES["cortex-m4"], triple=f"thumbv7em{_SOFT}", features="+dsp,-fpregs")

_CAPS = {"avx512": "x86-64-v4", "avx2": "x86-64-v3", "sse4": "x86-64-v2"}


def host() -> Machine:
    """This processor, with no more than the instruction set that FISSILE_ISA names."""
    return _capped(_detect(), os.environ.get("FISSILE_ISA", "").strip().lower())


def _capped(machine: Machine, cap: str) -> Machine:
    name = _CAPS.get(cap.replace("-", ""), cap)
    if cap in ("", "host", "native"):
        return machine
    if cap in ("portable", "generic", "neon", "aarch64"):
        if not machine.is_x86:
            base = "+neon" if machine.has("neon") else ""
            return replace(machine, cpu="generic", features=base)
        name = "x86-64-v2"
    if name not in _CAPS.values():
        raise InputError(f"FISSILE_ISA is {cap!r}; it may be {', '.join(_CAPS)}, neon or portable")
    limit = MACHINES[name]
    if not all(machine.has(feature[1:]) for feature in limit.features.split(",")):
        return machine
    return replace(limit, triple=machine.triple, l1=machine.l1, l2=machine.l2)


@cache
def _detect() -> Machine:
    import llvmlite.binding as llvm

    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the processor's name implies them
        features = ""
    found = Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, 16, 16)
    if found.has("avx512bw"):
        found = replace(found, vector_bytes=64, registers=32)
    elif found.has("avx2"):
        found = replace(found, vector_bytes=32)
    elif found.is_arm64:
        # LLVM's list is incomplete on Arm, and may be empty on macOS.
        known = ["+neon", "+dotprod"] if system.has_arm_dot_product() else ["+neon"]
        found = replace(found, registers=32, features=",".join(filter(None, [features, *known])))
    if found.cpu in ("znver1", "znver2"):
        found = replace(found, integer_multipliers=1)
    caches = system.data_cache_bytes()
    return replace(found, l1=caches.get(1, found.l1), l2=caches.get(2, found.l2))
