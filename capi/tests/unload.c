/* SPDX-License-Identifier: BSD-2-Clause */
/* A program's own SIGBUS handler still runs after it has read a file and unloaded the library. */
#define _POSIX_C_SOURCE 200809L

#include <dlfcn.h>
#include <nvm/nvm.h>
#include <signal.h>
#include <stddef.h>
#include <unistd.h>

static void succeed(int signal) { _exit(signal != SIGBUS); }

int main(int count, char** arguments) {
    struct sigaction own = {.sa_handler = succeed}, found;
    void* library = dlopen("libnvm-gpu.so", RTLD_NOW);
    nvm_result (*open_drive)(const char* const*, nvm_u32, const nvm_drive_options*, nvm_handle**);
    nvm_result (*read_drive)(nvm_handle*, void*, nvm_u64, nvm_u64);
    nvm_result (*close_drive)(nvm_handle*);
    nvm_handle* handle;
    const char* name = arguments[0];
    char byte;
    if (count != 1 || !library || sigaction(SIGBUS, &own, NULL)) return 2;
    *(void**)&open_drive = dlsym(library, "nvm_open_with");
    *(void**)&read_drive = dlsym(library, "nvm_read");
    *(void**)&close_drive = dlsym(library, "nvm_close");
    if (open_drive(&name, 1, NULL, &handle) || read_drive(handle, &byte, 1, 0)) return 3;
    if (close_drive(handle) || dlclose(library)) return 4;
    /* The test means nothing unless the library has put its handler in front. */
    if (sigaction(SIGBUS, NULL, &found) || found.sa_handler == succeed) return 5;
    raise(SIGBUS);
    return 6;
}
