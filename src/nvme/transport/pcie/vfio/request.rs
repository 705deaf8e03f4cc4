//! VFIO's ioctls. The bindings have the structures, but not the numbers.

use nix::{
    ioctl_none_bad, ioctl_readwrite_bad, ioctl_write_int_bad, ioctl_write_ptr_bad,
    request_code_none, sys::ioctl::ioctl_num_type,
};
use vfio_bindings::bindings::vfio::{
    VFIO_BASE, VFIO_TYPE, vfio_group_status, vfio_iommu_type1_dma_map, vfio_iommu_type1_dma_unmap,
    vfio_iommu_type1_info, vfio_region_info,
};

const fn number(index: u32) -> ioctl_num_type {
    request_code_none!(VFIO_TYPE, VFIO_BASE + index)
}

ioctl_write_int_bad!(check_extension, number(1));
ioctl_write_int_bad!(set_iommu, number(2));
ioctl_readwrite_bad!(group_status, number(3), vfio_group_status);
ioctl_write_ptr_bad!(set_container, number(4), libc::c_int);
ioctl_write_ptr_bad!(open_device, number(6), libc::c_char);
ioctl_readwrite_bad!(region_info, number(8), vfio_region_info);
ioctl_none_bad!(reset, number(11));
ioctl_readwrite_bad!(iommu_info, number(12), vfio_iommu_type1_info);
ioctl_write_ptr_bad!(map_dma, number(13), vfio_iommu_type1_dma_map);
ioctl_readwrite_bad!(unmap_dma, number(14), vfio_iommu_type1_dma_unmap);
