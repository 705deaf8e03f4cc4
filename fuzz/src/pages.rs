//! Identify data, logs, statuses and CAP: any bytes decode, and what was decoded survives encoding.

use nvm_gpu::internals::spec::{
    ControllerData, IDENTIFY_BYTES, NamespaceData,
    log::{self, Health, LoggedError},
    namespace_list,
    registers::Capabilities,
};

/// Decodes `bytes` as each structure.
pub fn check(bytes: &[u8]) {
    let mut page = [0; IDENTIFY_BYTES];
    page.iter_mut().zip(bytes.iter().cycle()).for_each(|(to, byte)| *to = *byte);

    let controller = ControllerData::decode(&page);
    assert_eq!(ControllerData::decode(&controller.encode()), controller);
    for text in [controller.serial, controller.model, controller.firmware] {
        assert!(text.bytes().all(|byte| matches!(byte, b' '..=b'~')), "{text:?}");
    }
    let namespace = NamespaceData::decode(&page);
    assert_eq!(NamespaceData::decode(&namespace.encode()), namespace);
    assert!(!namespace_list(&page).contains(&0));
    let capabilities = Capabilities::decode(log::number(bytes, 0, 8) as u64);
    assert_eq!(Capabilities::decode(capabilities.encode()), capabilities);

    assert!(Health::decode(bytes).celsius.is_none_or(|celsius| celsius > -273));
    let errors = LoggedError::decode_all(bytes);
    assert!(errors.len() <= bytes.len() / log::ERROR_BYTES);
    assert!(errors.iter().all(|error| !error.status.to_string().is_empty()));
}
