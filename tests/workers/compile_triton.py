"""Compiles the Triton kernel for GPUs that are not there, and prints what each version takes.

It is a program of its own, as the tests' Triton is the interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from rayvec.cluster.needs import model_of
from rayvec.options.sections import ModelOptions
from rayvec_workers.kernels.gpu import triton_engine as engine
from rayvec_workers.method.examples import Objective

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


def kind_of(name):
    if name in ("size", "span", "words", "window", "ring_size", "steps", "back"):
        return "i32"
    if name.endswith(("rates", "losses", "pairs", "_rows", "_factors")):
        return "*fp32"
    return "*i32" if name.endswith("slots") else "*i64"


def compiled_for(capability, architecture, loss, dim):
    counts = 10**7 // np.arange(1, 10**5 + 1)
    objective = Objective.of(model_of(ModelOptions(architecture, loss, dim), len(counts)), counts)
    kernel = engine.block_kernel if objective.in_blocks else engine.wave_kernel
    constants = engine.constants(objective, dim)
    signature = {it: "constexpr" if it in constants else kind_of(it) for it in kernel.arg_names}
    pointers = [number for number, kind in enumerate(signature.values()) if kind[0] == "*"]
    aligned = {(number,): [["tt.divisibility", 16]] for number in pointers}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(
        source, GPUTarget("cuda", capability, 32), engine.launch_options(objective)
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([CUOBJDUMP, "--dump-resource-usage", file.name], text=True)
    found = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    return {
        "registers": found["REG"],
        "spilled": found["STACK"] + found["LOCAL"],
        "shared": compiled.metadata.shared,
        "warps": compiled.metadata.num_warps,
        "reads_past_l1": "ld.global.cg" in compiled.asm["ptx"],
        "uses_tensor_cores": "mma" in compiled.asm["ptx"],
    }


if __name__ == "__main__":
    print(json.dumps([compiled_for(*case) for case in json.loads(sys.argv[1])]))
