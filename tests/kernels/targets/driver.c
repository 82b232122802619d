/* Calls one kernel through the entry convention, on buffers that end at guard pages.
 *
 * driver KERNEL BYTES...   reads every buffer from stdin, and writes them all back to stdout.
 * The test defines SYMBOLS, the entries of the objects that it links in.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

typedef int32_t Entry(void **buffers, int64_t *sizes, void *context);
typedef void Task(void *closure, int64_t begin, int64_t end, int64_t worker);

enum { THREADS = 3, MAX_BUFFERS = 32 };

extern Entry SYMBOLS;
static Entry *const kernels[] = {SYMBOLS};

static void *guarded(size_t bytes) {
    size_t page = sysconf(_SC_PAGESIZE), whole = (bytes + page - 1) / page * page;
    char *start = mmap(NULL, whole + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + whole, page, PROT_NONE)) abort();
    return start + whole - bytes;
}

static void *reserve(void *context, int64_t bytes) { return guarded((bytes + 63) / 64 * 64); }

static void fork_in_turn(void *context, Task *task, void *closure, int64_t jobs) {
    for (int64_t job = jobs - 1; job >= 0; job--) task(closure, job, job + 1, job % THREADS);
}

int main(int argc, char **argv) {
    struct { void *reserve, *fork; int64_t threads; } context = {reserve, fork_in_turn, THREADS};
    void *buffers[MAX_BUFFERS];
    for (int i = 2; i < argc; i++) {
        size_t bytes = atol(argv[i]);
        buffers[i - 2] = guarded(bytes);
        if (fread(buffers[i - 2], 1, bytes, stdin) != bytes) abort();
    }
    int status = kernels[atoi(argv[1])](buffers, NULL, &context);
    for (int i = 2; i < argc; i++) fwrite(buffers[i - 2], 1, atol(argv[i]), stdout);
    return status;
}
