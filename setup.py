"""Declares the C core. Everything else is in setup.cfg."""

import sys
from glob import glob

import numpy
from setuptools import Extension, setup

if sys.platform != "linux" or sys.maxsize < 2**32:
    sys.exit(f"zmqdist runs only on 64-bit Linux, and this is {sys.platform}.")

setup(
    ext_modules=[
        Extension(
            "shm._core",
            sources=sorted(glob("shm/csrc/*/*.c")),
            depends=sorted(glob("shm/csrc/*/*.h")),
            include_dirs=["shm/csrc", numpy.get_include()],
            extra_compile_args=[
                "-std=gnu11",
                "-O3",
                "-flto",
                "-fno-plt",
                "-Wall",
                "-Wextra",
                "-fvisibility=hidden",
                "-ffp-contract=off",  # the same bits from every vector level
            ],
        )
    ]
)
