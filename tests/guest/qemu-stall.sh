# shellcheck shell=bash
# Stalls QEMU 7.2 with none of our code: one CPU takes timer interrupts while the other maps and unmaps a BAR.
# Run it beside two busy loops. docs/kernel-module.md has the cause.
# guests: 6.1-noiommu

unbind "$DRIVE_PLAIN"
# shellcheck disable=SC2016 # The variable is Perl's.
taskset 2 perl -MTime::HiRes=ualarm -e '$SIG{ALRM} = sub {}; ualarm 100, 100; 1 while 1' &
# Bit 1 of the PCI command register, at offset 4, enables the BARs.
# shellcheck disable=SC2016 # The variables are Perl's.
taskset 1 perl -MTime::HiRes=usleep -e '
    open CONFIG, "+<", shift or die;
    while (time < $^T + 60) {
        for (0, 2) { sysseek CONFIG, 4, 0; syswrite CONFIG, pack "v", $_; usleep 500 }
    }' "$PCI/$DRIVE_PLAIN/config"
