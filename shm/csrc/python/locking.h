/* What stands in for the GIL in a free-threaded Python. Elsewhere these do nothing.
 *
 * Every call from Python into an engine, or into one of its requests, runs in the engine's critical
 * section. Like the GIL, that is given up whenever the thread waits, so the same code is right for
 * both. Different engines run at the same time. */
#pragma once

#include "python/python.h"

#ifndef Py_BEGIN_CRITICAL_SECTION /* before Python 3.13 */
#define Py_BEGIN_CRITICAL_SECTION(object) {
#define Py_END_CRITICAL_SECTION() }
#endif

/* The value of the expression, which is evaluated in the object's critical section. */
#define LOCKED(object, expression)                                                                 \
    ({                                                                                             \
        __typeof__(expression) locked_value;                                                       \
        Py_BEGIN_CRITICAL_SECTION(object);                                                         \
        locked_value = (expression);                                                               \
        Py_END_CRITICAL_SECTION();                                                                 \
        locked_value;                                                                              \
    })

/* The same outside all critical sections, for users' code, which may run for long and never wait.
 * A thread that has waited takes only its innermost section again, which here guards nothing. */
#ifdef Py_GIL_DISABLED
#define UNLOCKED(expression)                                                                       \
    ({                                                                                             \
        PyObject nobodys = {0};                                                                    \
        LOCKED(&nobodys, (PyEval_RestoreThread(PyEval_SaveThread()), (expression)));               \
    })
#else
#define UNLOCKED(expression) (expression)
#endif
