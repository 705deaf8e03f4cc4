// SPDX-License-Identifier: BSD-2-Clause
// Lets a function that pybind11 binds, as in a PyTorch extension, take what Python's
// `Queues.launch` gives: an nvm_drive, an nvm_buffer or an nvm_array.
#pragma once

#include <pybind11/pybind11.h>

#include <cstring>

#include "nvm/array_layout.h"

namespace nvm {
namespace detail {

// Python has each structure as an array of one item. The three differ in size.
template <class Structure>
struct StructureCaster {
    PYBIND11_TYPE_CASTER(Structure, pybind11::detail::const_name("numpy.ndarray"));

    bool load(pybind11::handle object, bool /*convert*/) {
        if (!pybind11::isinstance<pybind11::buffer>(object)) return false;
        const auto array = pybind11::reinterpret_borrow<pybind11::buffer>(object).request();
        if (array.size != 1 || array.itemsize != sizeof value) return false;
        std::memcpy(&value, array.ptr, sizeof value);
        return true;
    }
};

}  // namespace detail
}  // namespace nvm

template <>
struct pybind11::detail::type_caster<nvm_drive> : nvm::detail::StructureCaster<nvm_drive> {};
template <>
struct pybind11::detail::type_caster<nvm_buffer> : nvm::detail::StructureCaster<nvm_buffer> {};
template <>
struct pybind11::detail::type_caster<nvm_array> : nvm::detail::StructureCaster<nvm_array> {};
