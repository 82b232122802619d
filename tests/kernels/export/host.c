/* A host program, valid as C and as C++, that uses everything the libraries of test_export.py offer. */
#include <dirent.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "model.h"
#include "second.h"

#define CHECK(condition) \
    do { if (!(condition)) { printf("line %d: %s\n", __LINE__, #condition); exit(1); } } while (0)

enum { M = 67, N = 70, K = 129 };
static float x[M * K], w[N * K], bias[N], expected[M * N];
static layer_constants *bound;

static int threads(void) {
    int count = -2; /* . and .. */
    DIR *tasks = opendir("/proc/self/task");
    while (readdir(tasks)) count++;
    closedir(tasks);
    return count;
}

static void *check_layer(void *unused) {
    float *y = (float *)malloc(sizeof expected + 4) + 1; /* aligned only as a float must be */
    for (int round = 0; round < 6; round++) {
        memset(y, 0xff, sizeof expected);
        CHECK((round % 2 ? layer(x, w, bias, y) : layer_run(bound, x, y)) == TILEWRIGHT_OK);
        CHECK(memcmp(y, expected, sizeof expected) == 0);
    }
    free(y - 1);
    return unused;
}

static void answers(void) {
    float steps[4], table[5] = {1, 2, 4, 8, 16}, picked[2], shares[6];
    int64_t good[2] = {4, 1}, bad[2] = {0, 5};
    pick_constants *kept;
    check_layer(NULL);
    CHECK(differences(table, steps, 5) == TILEWRIGHT_OK && steps[0] == 1 && steps[3] == 8);
    CHECK(pick_bind(&kept, table, 5) == TILEWRIGHT_OK);
    table[4] = 0;
    CHECK(pick_run(kept, good, picked, 2) == TILEWRIGHT_OK && picked[0] == 16 && picked[1] == 2);
    CHECK(pick_run(kept, bad, picked, 2) == TILEWRIGHT_INDEX_OUT_OF_RANGE);
    pick_release(kept);
    CHECK(second(x, shares) == TILEWRIGHT_OK && fabsf(shares[0] / shares[1] - expf(x[0] - x[1])) < 1e-3f);
}

static void bad_arguments(void) {
    layer_constants *none = bound;
    CHECK(layer(x, NULL, bias, expected) == TILEWRIGHT_BAD_ARGUMENT);
    CHECK(layer_run(NULL, x, expected) == TILEWRIGHT_BAD_ARGUMENT);
    CHECK(layer_bind(&none, NULL, bias) == TILEWRIGHT_BAD_ARGUMENT && none == NULL);
    CHECK(layer_bind(NULL, w, bias) == TILEWRIGHT_BAD_ARGUMENT);
    CHECK(differences(x, w, 1) == TILEWRIGHT_BAD_ARGUMENT && differences(x, w, -3) == TILEWRIGHT_BAD_ARGUMENT);
    CHECK(differences(x, x + 4, 5) == TILEWRIGHT_BAD_ARGUMENT && differences(x + 3, x, 5) == TILEWRIGHT_BAD_ARGUMENT);
    CHECK(differences(x, x + 5, 5) == TILEWRIGHT_OK && differences(x + 4, x, 5) == TILEWRIGHT_OK);
}

static void callers_on_small_stacks(void) {
    pthread_t callers[4];
    pthread_attr_t small;
    long least = sysconf(_SC_THREAD_STACK_MIN);
    pthread_attr_init(&small);
    CHECK(pthread_attr_setstacksize(&small, least > 32768 ? least : 32768) == 0);
    for (int i = 0; i < 4; i++) CHECK(pthread_create(&callers[i], &small, check_layer, NULL) == 0);
    for (int i = 0; i < 4; i++) pthread_join(callers[i], NULL);
}

static void pool(int workers) {
    int status;
    check_layer(NULL);
    CHECK(threads() == 1 + workers);
    if (fork() == 0) {
        check_layer(NULL);
        _exit(threads() != 1 + workers);
    }
    CHECK(wait(&status) > 0 && status == 0);
    model_shutdown();
    while (threads() > 1) usleep(1000); /* a joined thread lingers in /proc for a moment */
    model_set_threads(1);
    check_layer(NULL);
    CHECK(threads() == 1);
    model_set_threads(0);
    check_layer(NULL);
    CHECK(threads() == 1 + workers);
}

static void without_memory(void) {
    static float y[M * N];
    struct rlimit before, none;
    layer_constants *more;
    void *taken = NULL;
    model_shutdown();
    getrlimit(RLIMIT_AS, &before);
    none = before;
    none.rlim_cur = 0;
    setrlimit(RLIMIT_AS, &none);
    for (void **block; (block = (void **)malloc(1024)); taken = block) *block = taken;
    int called = layer(x, w, bias, y), binding = layer_bind(&more, w, bias);
    setrlimit(RLIMIT_AS, &before);
    CHECK(called == TILEWRIGHT_OUT_OF_MEMORY && binding == TILEWRIGHT_OUT_OF_MEMORY && taken != y);
    check_layer(NULL);
}

int main(int count, char **words) {
    alarm(120);
    CHECK(count > 1);
    for (int i = 0; i < M * K; i++) x[i] = (float)(i % 7 - 3);
    for (int i = 0; i < N * K; i++) w[i] = (float)(i % 5 - 2);
    for (int j = 0; j < N; j++) bias[j] = (float)j + 0.5f;
    for (int i = 0; i < M * N; i++) {
        expected[i] = bias[i % N];
        for (int k = 0; k < K; k++) expected[i] += x[i / N * K + k] * w[i % N * K + k];
    }
    int status = layer_bind(&bound, w, bias);
    if (!strcmp(words[1], "unsupported")) return status != TILEWRIGHT_UNSUPPORTED_CPU || second(x, w) != status;
    CHECK(status == TILEWRIGHT_OK);
    if (!strcmp(words[1], "pool")) pool(atoi(words[2]));
    else if (!strcmp(words[1], "memory")) without_memory();
    else answers(), callers_on_small_stacks(), bad_arguments();
    layer_release(bound);
    model_shutdown();
    second_shutdown();
    return 0;
}
