/* Runs the encoder that test_whole.py exports: `model WEIGHTS BATCH LENGTH` reads ids and mask, and writes the output.
 * Its exit status is that of the first call that fails. */
#include <stdio.h>
#include <stdlib.h>

#include "encoder.h"

#define CHECK(condition) \
    do { if (!(condition)) { fprintf(stderr, "line %d: %s\n", __LINE__, #condition); return 100; } } while (0)

int main(int argc, char **argv) {
    CHECK(argc == 4);
    int64_t batch = atol(argv[2]), length = atol(argv[3]), tokens = batch * length, shape[3];
    encoder_model *model = (encoder_model *)argv;
    int status = encoder_load(&model, argv[1]);
    CHECK((status == TILEWRIGHT_OK) == (model != NULL));
    if (status || (status = encoder_output_shapes(shape, batch, length))) return status;
    CHECK(shape[0] == batch && shape[1] == length);

    int64_t *ids = (int64_t *)malloc(2 * tokens * sizeof *ids), *mask = ids + tokens;
    float *out = (float *)malloc(tokens * shape[2] * sizeof *out);
    CHECK(fread(ids, sizeof *ids, 2 * tokens, stdin) == (size_t)(2 * tokens));
    CHECK(encoder_run(NULL, ids, mask, out, batch, length) == TILEWRIGHT_BAD_ARGUMENT);
    CHECK(encoder_run(model, ids, NULL, out, batch, length) == TILEWRIGHT_BAD_ARGUMENT);
    CHECK(encoder_run(model, ids, mask, (float *)(mask + tokens) - 1, batch, length) == TILEWRIGHT_BAD_ARGUMENT);
    CHECK(encoder_run(model, ids, mask, out, batch, -1) == TILEWRIGHT_BAD_ARGUMENT);
    CHECK(encoder_load(NULL, argv[1]) == TILEWRIGHT_BAD_ARGUMENT);
    status = encoder_run(model, ids, mask, out, batch, length);
    fwrite(out, sizeof *out, tokens * shape[2], stdout);
    encoder_release(model);
    encoder_release(NULL);
    encoder_shutdown();
    return status;
}
