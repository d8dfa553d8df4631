#include "engine/plan.h"

#include "kernels/copy.h"

void plan_measure(plan *p, int size)
{
    for (int i = 0; i < size; i++) {
        p->sent += p->sends[i].bytes;
        p->received += p->receives[i].bytes;
        p->largest = p->largest_sent = larger(p->largest_sent, p->sends[i].bytes);
    }
}

void plan_fill_with_identity(const plan *p)
{
    piece output = p->receives[0]; /* only rank 0 has nobody before it */
    size_t done = smaller(p->identity.bytes, output.bytes);
    copy(output.data, p->identity.data, done);
    for (; done < output.bytes; done *= 2)
        copy(output.data + done, output.data, smaller(done, output.bytes - done));
}

void plan_arrive(plan *p, control *c)
{
    round_header *mine = header_of(c, c->rank, c->round + 1);
    mine->flags = p->flags | p->caveats;
    mine->signature = p->signature;
    mine->balance = p->balance;
    mine->largest = p->largest_sent;
    round_arrive(c);
}
