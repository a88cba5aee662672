// Runs under the emulator, and calls the library that it is given for `bridge.py`.
//
// A request is a function's name, a size, and that many bytes: the arguments, the places of all pointers, and the
// memory that they point to. Pointers come as offsets. The reply is the result, and the bytes as the call left them.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    int64_t low, high;
} Result;  // the two registers in which Arm returns an integer or a small struct

typedef Result Function(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t);

int main(int argc, char **argv) {
    void *library = argc == 2 ? dlopen(argv[1], RTLD_NOW) : NULL;
    if (!library) return 1;
    struct {
        char name[40];
        int64_t size, places, num_pointers;
    } request;
    while (fread(&request, sizeof request, 1, stdin)) {
        char *memory = aligned_alloc(64, request.size);
        if (!fread(memory, request.size, 1, stdin)) return 1;
        int64_t *words = (int64_t *)memory;
        for (int64_t i = 0; i < request.num_pointers; i++) words[words[request.places + i]] += (intptr_t)memory;
        Function *function = (Function *)dlsym(library, request.name);
        Result result = function(words[0], words[1], words[2], words[3], words[4], words[5]);
        fwrite(&result, sizeof result, 1, stdout);
        fwrite(memory, request.size, 1, stdout);
        fflush(stdout);
        free(memory);
    }
}
