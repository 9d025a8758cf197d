long token_ns(void) { return 1000000; }
double perplexity(void) { return 10.0; }
