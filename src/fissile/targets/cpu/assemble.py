"""LLVM IR to an object file, for any machine."""

from __future__ import annotations

from functools import cache

import llvmlite.binding as llvm

from fissile.targets.cpu.machine import Machine

RECIPE = 1
"""Part of the key of cached code. Raise it when the same IR would give another object file."""


@cache
def target_machine(machine: Machine) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    reloc = "static" if machine.is_cortex_m or machine.is_wasm else "pic"
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        cpu=machine.cpu, features=machine.features, opt=2, reloc=reloc, codemodel="small"
    )


def _optimised(text: str, machine: Machine) -> llvm.ModuleRef:
    """Hand-vectorised code needs only clean-up passes, which keeps compiling quick."""
    target = target_machine(machine)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(target.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(2)))
    return module


def object_file(text: str, machine: Machine) -> bytes:
    return bytes(target_machine(machine).emit_object(_optimised(text, machine)))


def assembly(text: str, machine: Machine) -> str:
    return str(target_machine(machine).emit_assembly(_optimised(text, machine)))
