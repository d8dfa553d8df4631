/* From the arguments of each collective to its plan; _core.pyi names the arguments. */
#pragma once

#include "python/arguments.h"

#define DECLARE(name, arguments) bool plan_##name(call *, PyObject *const *);
COLLECTIVES(DECLARE)
#undef DECLARE
