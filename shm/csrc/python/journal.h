/* What a pool's caller and one of its workers share about one batch of tasks.
 *
 * The caller leaves its order here, if that fits, and then tells the worker through a socket.
 *
 * The worker claims each task before it starts it, and the caller may take back those that are not
 * claimed. One atomic word decides between them, so a task never runs twice. The worker writes each
 * outcome here before it claims the next task. If it then dies, the caller still has the outcomes,
 * and knows which task was running.
 *
 * Raising `written` hands the caller the right to read the records below it. [journal]
 */
#pragma once

#include "python/python.h"

enum {
    LONGEST_RECORD = 128 * 1024,
    JOURNAL_BYTES = 4 * LONGEST_RECORD,
};

extern PyTypeObject journal_type;
