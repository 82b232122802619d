/* Steps through the decoder that test_session.py exports. For each argument after the weights, it reads that many
 * tokens and writes their logits; a 0 starts over. */
#include <stdio.h>
#include <stdlib.h>

#include "decoder.h"

#define CHECK(condition) \
    do { if (!(condition)) { fprintf(stderr, "line %d: %s\n", __LINE__, #condition); return 100; } } while (0)

int main(int argc, char **argv) {
    int64_t ids[16], unknown[16] = {1000}, shape[3];
    float logits[16 * 11];
    decoder_model *model;
    decoder_session *session;
    CHECK(decoder_load(&model, argv[1]) == TILEWRIGHT_OK);
    CHECK(decoder_session_open(&session, NULL) == TILEWRIGHT_BAD_ARGUMENT && !session);
    CHECK(decoder_session_open(&session, model) == TILEWRIGHT_OK);
    for (int word = 2; word < argc; word++) {
        int64_t count = atol(argv[word]);
        if (!count) {
            decoder_session_reset(session);
            continue;
        }
        CHECK(fread(ids, sizeof *ids, count, stdin) == (size_t)count);
        CHECK(decoder_step_shapes(session, shape, 1, count) == TILEWRIGHT_OK && shape[1] == count && shape[2] == 11);
        CHECK(decoder_step(NULL, ids, logits, 1, count) == TILEWRIGHT_BAD_ARGUMENT);
        CHECK(decoder_step(session, unknown, logits, 1, count) == TILEWRIGHT_INDEX_OUT_OF_RANGE);
        CHECK(decoder_step(session, ids, logits, 1, count) == TILEWRIGHT_OK);
        fwrite(logits, sizeof *logits, count * 11, stdout);
        CHECK(decoder_step(session, ids, logits, 2, 1) == TILEWRIGHT_BAD_ARGUMENT);
    }
    decoder_session_close(session);
    decoder_session_close(NULL);
    decoder_release(model);
    return 0;
}
