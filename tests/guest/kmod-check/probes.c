// Scenarios that print the module's answer, for the case to judge.
#include <unistd.h>

#include "check.h"
#include "module.h"
#include "scenarios.h"

void print_info(const char* node, char**) {
    struct nvm_ioctl_info info;
    memset(&info, 0xff, sizeof(info));
    EXPECT(0, request(open_node(node), NVM_IOCTL_INFO, &info));
    CHECK(info.abi_version == NVM_ABI_VERSION && info.bar0_offset_4k == 0);
    CHECK((int)info.host_page_size == HOST_PAGE && info.gpu_page_size == GPU_PAGE);
    printf("%04x:%02x:%02x.%x bar0=%llu gpu=%d gpu-driver=%d iommu=%s\n", info.pci_domain,
           info.pci_bus, info.pci_device, info.pci_function, info.bar0_size,
           !!(info.features & NVM_FEATURE_GPU), !!(info.features & NVM_FEATURE_GPU_DRIVER),
           info.features & NVM_FEATURE_IOMMU ? "on" : "off");
}

void print_open(const char* node, char**) { puts(errno_name(try_open(node))); }

void print_pin(const char* node, char** arguments) {
    uint32_t memory = parse_memory(arguments[0]);
    // Without the mock there is no GPU memory, and the module must say why it cannot pin any.
    struct buffer buffer = buffer_allocate(
        access("/dev/nv-p2p-mock", F_OK) ? NVM_MEMORY_HOST : memory, atol(arguments[1]) * KIB);
    buffer.memory = memory;
    buffer.data -= (uintptr_t)buffer.data % page_size(memory);
    puts(errno_name(buffer_pin(open_node(node), &buffer)));
}
