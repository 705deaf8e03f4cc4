// Each scenario takes the node and its further arguments, and returns only if it passed.
#pragma once

#include <stdint.h>

uint32_t parse_memory(const char* name);

// probes.c
void print_info(const char* node, char** arguments);
void print_open(const char* node, char** arguments);
void print_pin(const char* node, char** arguments);

// data.c
void check_exchange(const char* node, char** arguments);
void check_round_trip(const char* node, char** arguments);
void check_addresses(const char* node, char** arguments);
void check_legacy(const char* node, char** arguments);

// refusals.c
void check_bad_arguments(const char* node, char** arguments);
void check_bad_imports(const char* node, char** arguments);
void check_failed_pins(const char* node, char** arguments);
void check_memlock(const char* node, char** arguments);
void check_exclusive(const char* node, char** arguments);

// lifetime.c
void keep_reading(const char* node, char** arguments);
void check_removal(const char* node, char** arguments);
void check_close_orders(const char* node, char** arguments);
void check_stop_dma(const char* node, char** arguments);
void check_pin_rounds(const char* node, char** arguments);

// lending.c
void check_lending(const char* node, char** arguments);
