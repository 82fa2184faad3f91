/* Stands in for the runtime of release 0.1.0, by defining its one private symbol first. */
#include <opwright.h>
#include <stdio.h>

static void report(const char* text, size_t length) { fwrite(text, 1, length, stdout); }

static const struct {
    size_t version;
    void (*report)(const char*, size_t);
} services = {96, report};

const void* owrtServices(void) { return &services; }

int main(void) { return aclnnOwAdd(NULL, 0, NULL, NULL) == ACLNN_SUCCESS; }
