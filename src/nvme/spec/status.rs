//! Completion statuses and their texts.

use std::fmt;

/// A status code with its type, and the do-not-retry bit (DNR), which comparisons leave out.
#[derive(Clone, Copy, Debug, Eq)]
pub struct Status(u16);

const CODE: u16 = 0x7ff;
const DO_NOT_RETRY: u16 = 0x4000;

impl PartialEq for Status {
    fn eq(&self, other: &Self) -> bool {
        self.code() == other.code()
    }
}

macro_rules! statuses {
    ($($code:literal $($name:ident)? $text:literal,)*) => {
        impl Status {
            $($(#[doc = $text] pub const $name: Self = Self($code);)?)*

            fn text(self) -> Option<&'static str> {
                match self.code() {
                    $($code => Some($text),)*
                    _ => None,
                }
            }
        }
    };
}

statuses! {
    0x000 SUCCESS "success",
    0x001 INVALID_OPCODE "invalid opcode",
    0x002 INVALID_FIELD "invalid field in command",
    0x003 ID_CONFLICT "command id already in use",
    0x004 TRANSFER_ERROR "data transfer error",
    0x005 "aborted by a power loss notification",
    0x006 INTERNAL_ERROR "internal error",
    0x007 "aborted on request",
    0x008 "aborted by deletion of its queue",
    0x009 "aborted by a failed fused command",
    0x00a "aborted by a missing fused command",
    0x00b INVALID_NAMESPACE "invalid namespace or format",
    0x00c SEQUENCE_ERROR "command sequence error",
    0x012 "invalid use of the controller memory buffer",
    0x013 PRP_OFFSET_INVALID "invalid PRP offset",
    0x014 "atomic write unit exceeded",
    0x015 "operation denied",
    0x01c "sanitize failed",
    0x01d "sanitize in progress",
    0x020 WRITE_PROTECTED "namespace is write protected",
    0x021 "command interrupted",
    0x022 "transient transport error",
    0x023 "prohibited by lockdown",
    0x024 MEDIA_NOT_READY "media not ready",
    0x080 OUT_OF_RANGE "block out of range",
    0x081 CAPACITY_EXCEEDED "capacity exceeded",
    0x082 NAMESPACE_NOT_READY "namespace not ready",
    0x083 "reservation conflict",
    0x084 "format in progress",
    0x100 INVALID_CQ "invalid completion queue",
    0x101 INVALID_QUEUE_ID "invalid queue id",
    0x102 INVALID_QUEUE_SIZE "invalid queue size",
    0x108 "invalid interrupt vector",
    0x109 INVALID_LOG "invalid log page",
    0x10a "invalid format",
    0x10c INVALID_DELETION "invalid queue deletion",
    0x10d "feature cannot be saved",
    0x10e "feature cannot be changed",
    0x180 "conflicting attributes",
    0x181 "invalid protection information",
    0x182 "write to a read-only range",
    0x280 WRITE_FAULT "write fault",
    0x281 READ_ERROR "unrecovered read error",
    0x282 "end-to-end guard check error",
    0x283 "end-to-end application tag check error",
    0x284 "end-to-end reference tag check error",
    0x285 "compare failure",
    0x286 "access denied",
    0x287 "deallocated or unwritten block",
    0x300 "internal path error",
    0x301 "asymmetric access: persistent loss",
    0x302 "asymmetric access: inaccessible",
    0x303 "asymmetric access: in transition",
    0x360 "controller pathing error",
}

impl Status {
    /// From the 15 bits of a completion's status field.
    pub fn from_field(field: u16) -> Self {
        Self(field & (CODE | DO_NOT_RETRY))
    }

    /// The type and the code: 0x281 is an unrecovered read error.
    pub fn code(self) -> u16 {
        self.0 & CODE
    }

    /// What [`Status::from_field`] makes this of.
    pub fn as_received(self) -> u16 {
        self.0
    }

    /// Whether the drive says that the same command would fail again.
    pub fn do_not_retry(self) -> bool {
        self.0 & DO_NOT_RETRY != 0
    }

    /// Whether the drive is still starting, and will take the same command later.
    pub fn is_not_ready_yet(self) -> bool {
        [Self::NAMESPACE_NOT_READY, Self::MEDIA_NOT_READY].contains(&self) && !self.do_not_retry()
    }

    /// The status field that our controllers post: an error says "do not retry".
    pub fn field(self) -> u16 {
        if self.is_success() { 0 } else { DO_NOT_RETRY | self.0 }
    }

    /// Whether the command succeeded.
    pub fn is_success(self) -> bool {
        self == Self::SUCCESS
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unlisted = match self.code() >> 8 {
            0 => "unlisted generic error",
            1 => "unlisted command-specific error",
            2 => "unlisted media error",
            3 => "unlisted path error",
            7 => "vendor-specific error",
            _ => "error of a reserved type",
        };
        write!(f, "{} (NVMe status {:#x})", self.text().unwrap_or(unlisted), self.code())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bit_of_the_code_counts() {
        assert!((1..0x800).all(|field| !Status::from_field(field).is_success()));
        assert_eq!(Status::from_field(0x4281), Status::READ_ERROR);
        assert_eq!(Status::READ_ERROR.to_string(), "unrecovered read error (NVMe status 0x281)");
        assert!(Status::from_field(0x7c3).to_string().starts_with("vendor-specific"));
    }
}
