/* SPDX-License-Identifier: BSD-2-Clause */
/* Assertions for the tests of the C interface. */
#ifndef CHECK_H
#define CHECK_H

#include <nvm/nvm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                 \
    do {                                                                                 \
        if (!(condition)) {                                                              \
            fprintf(stderr, "%s:%d: not true: %s\nlast error: %s\n", __FILE__, __LINE__, \
                    #condition, nvm_last_error());                                       \
            exit(1);                                                                     \
        }                                                                                \
    } while (0)

#define SUCCEEDS(call) CHECK((call) == NVM_SUCCESS)
#define FAILS(call, result, words) CHECK((call) == (result) && strstr(nvm_last_error(), words))

#endif /* CHECK_H */
