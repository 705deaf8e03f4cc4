// Assertions that end the program with the place and the cause.
#pragma once

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline const char* errno_name(int error) { return error ? strerrorname_np(error) : "OK"; }

#define FAIL(format, ...)                                                        \
    do {                                                                         \
        fprintf(stderr, "%s:%d: " format "\n", __FILE__, __LINE__, __VA_ARGS__); \
        exit(1);                                                                 \
    } while (0)

#define CHECK(condition)                                                                 \
    do {                                                                                 \
        if (!(condition)) FAIL("%s is false (errno %s)", #condition, errno_name(errno)); \
    } while (0)

// `call` gives 0 or an errno.
#define EXPECT(wanted, call)                                                         \
    do {                                                                             \
        int got_ = (call);                                                           \
        if (got_ != (wanted))                                                        \
            FAIL("%s gave %s, not %s", #call, errno_name(got_), errno_name(wanted)); \
    } while (0)
