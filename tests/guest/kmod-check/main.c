// Exercises libnvm.ko from user space, in a guest. It overwrites the drive that it is given.
#include "check.h"
#include "module.h"
#include "scenarios.h"

static const struct {
    const char* name;
    void (*run)(const char* node, char** arguments);
    int argument_count;
    const char* usage;
} scenarios[] = {
    {"info", print_info, 0, ""},
    {"open", print_open, 0, ""},
    {"pin", print_pin, 2, "host|gpu KIB"},
    {"exchange", check_exchange, 4, "host|gpu NSID EXPECTED-FILE NEW-FILE"},
    {"round-trip", check_round_trip, 1, "host|gpu"},
    {"addresses", check_addresses, 0, ""},
    {"legacy", check_legacy, 0, ""},
    {"bad-arguments", check_bad_arguments, 0, ""},
    {"bad-imports", check_bad_imports, 0, ""},
    {"failed-pins", check_failed_pins, 0, ""},
    {"memlock", check_memlock, 0, ""},
    {"exclusive", check_exclusive, 0, ""},
    {"keep-reading", keep_reading, 0, ""},
    {"removal", check_removal, 0, ""},
    {"close-orders", check_close_orders, 0, ""},
    {"stop-dma", check_stop_dma, 0, ""},
    {"lending", check_lending, 0, ""},
    {"pin-rounds", check_pin_rounds, 0, ""},
};

uint32_t parse_memory(const char* name) {
    if (strcmp(name, "host") == 0) return NVM_MEMORY_HOST;
    if (strcmp(name, "gpu") == 0) return NVM_MEMORY_GPU;
    FAIL("%s is no kind of memory", name);
}

int main(int argc, char** argv) {
    const size_t count = sizeof(scenarios) / sizeof(scenarios[0]);
    setlinebuf(stdout);
    for (size_t i = 0; i < count; i++) {
        if (argc == 3 + scenarios[i].argument_count && strcmp(argv[1], scenarios[i].name) == 0) {
            scenarios[i].run(argv[2], argv + 3);
            return 0;
        }
    }
    for (size_t i = 0; i < count; i++) {
        fprintf(stderr, "usage: kmod-check %s NODE %s\n", scenarios[i].name, scenarios[i].usage);
    }
    return 2;
}
