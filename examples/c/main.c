/* Runs a model of one input on a file of raw elements, and prints its first output.
 *
 *     fissile build MODEL --threads 4 -o build
 *     cc -O2 -fopenmp -Ibuild main.c build/model.o -o build/run
 *     build/run input.bin
 */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

_Static_assert(MODEL_INPUT_COUNT == 1 && MODEL_OUTPUT_COUNT == 1, "one input and one output");

static _Alignas(MODEL_ARENA_ALIGNMENT) unsigned char arena[MODEL_ARENA_BYTES];
static model_input_0_t input[MODEL_INPUT_0_ELEMENTS];
static model_output_0_t output[MODEL_OUTPUT_0_ELEMENTS];

static void parallel_for(void *context, void (*job)(void *, int), void *work, int count) {
    (void)context;
#pragma omp parallel for num_threads(MODEL_THREADS)
    for (int i = 0; i < count; i++) job(work, i);
}

static double real(model_output_0_t stored) {
#ifdef MODEL_OUTPUT_0_SCALE
    return MODEL_OUTPUT_0_SCALE * (stored - MODEL_OUTPUT_0_ZERO_POINT);
#else
    return stored;
#endif
}

int main(int count, char **arguments) {
    FILE *file = count == 2 ? fopen(arguments[1], "rb") : NULL;
    if (!file || fread(input, sizeof input, 1, file) != 1 || fgetc(file) != EOF) {
        fprintf(stderr, "give a file of %ld elements of %s, for the input %s\n",
                (long)MODEL_INPUT_0_ELEMENTS, MODEL_INPUT_0_TYPE, MODEL_INPUT_0_NAME);
        return EXIT_FAILURE;
    }
    fclose(file);

    const void *inputs[] = {input};
    void *outputs[] = {output};
    if (model_run_parallel(arena, inputs, outputs, parallel_for, NULL) != MODEL_OK) {
        fputs("the model refused its input\n", stderr);
        return EXIT_FAILURE;
    }
    for (long i = 0; i < MODEL_OUTPUT_0_ELEMENTS; i++) printf("%.9g\n", real(output[i]));
    return EXIT_SUCCESS;
}
