// Times oneCCL's in-place all_reduce of bfloat16: oneccl BYTES...
// Rank 0 prints the seconds for each size. There is no Python in the loop, which favours oneCCL.
#include <mpi.h>

#include <algorithm>
#include <cstdio>
#include <oneapi/ccl.hpp>
#include <string>
#include <vector>

constexpr uint16_t ONE = 0x3f80, TWO = 0x4000;
constexpr double BATCH_SECONDS = 0.03;

static double seconds_per_call(const ccl::communicator &comm, std::vector<uint16_t> &x, int repeats)
{
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int i = 0; i < repeats; i++)
        ccl::allreduce(x.data(), x.data(), x.size(), ccl::datatype::bfloat16, ccl::reduction::sum,
                       comm)
            .wait();
    double seconds = (MPI_Wtime() - start) / repeats;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

static ccl::communicator connect(int rank)
{
    ccl::kvs::address_type address;
    auto store = rank == 0 ? ccl::create_main_kvs() : nullptr;
    if (store)
        address = store->get_address();
    MPI_Bcast(address.data(), address.size(), MPI_BYTE, 0, MPI_COMM_WORLD);
    return ccl::create_communicator(2, rank, store ? store : ccl::create_kvs(address));
}

int main(int count, char **arguments)
{
    int rank;
    ccl::init();
    MPI_Init(nullptr, nullptr);
    std::atexit([] { MPI_Finalize(); });
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    ccl::communicator comm = connect(rank);
    for (int i = 1; i < count; i++) {
        std::vector<uint16_t> x(std::stoul(arguments[i]) / 2, ONE);
        double seconds = seconds_per_call(comm, x, 1);
        if (std::count(x.begin(), x.end(), TWO) != long(x.size()))
            MPI_Abort(MPI_COMM_WORLD, 1);
        std::fill(x.begin(), x.end(), 0);
        for (int batch = 0; batch < 3; batch++)
            seconds = seconds_per_call(comm, x, 1 + BATCH_SECONDS / seconds);
        if (rank == 0)
            std::printf("seconds %g\n", seconds);
    }
}
