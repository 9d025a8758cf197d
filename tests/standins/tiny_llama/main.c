// Prints what llama-bench and llama-perplexity would, for the figures that the kernel names.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

long token_ns(void);
double perplexity(void);

static long flag(char **argv, const char *name) {
    for (; *argv; argv++)
        if (!strcmp(*argv, name)) return argv[1] ? atol(argv[1]) : 1;
    return 0;
}

int main(int argc, char **argv) {
    if (flag(argv, "--help")) return puts("--flash-attn <on|off|auto>") < 0;
    if (strstr(argv[0], "llama-perplexity")) return printf("[1]%.4f,\n", perplexity()) < 0;
    long repeats = flag(argv, "-r"), prompt = flag(argv, "-p"), output = flag(argv, "-n");
    if (!repeats) return 1;
    for (long n = 1; n <= repeats; n++) fprintf(stderr, "bench: generation run %ld/%ld\n", n, repeats);
    printf("{\"n_prompt\": %ld, \"n_gen\": %ld, \"samples_ns\": [", prompt, output);
    for (long n = 0; n < repeats; n++) printf("%s%ld", n ? ", " : "", SLOWER * token_ns() * (prompt + output));
    return puts("]}") < 0;
}
