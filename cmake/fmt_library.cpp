// fmt's library part, from its headers: PyPI has it only as a shared library, which a wheel cannot
// rely on, and as headers alone it would be compiled into every file.
#include <fmt/format-inl.h>

template auto fmt::detail::thousands_sep_impl<char>(fmt::locale_ref) -> thousands_sep_result<char>;
template auto fmt::detail::decimal_point_impl<char>(fmt::locale_ref) -> char;
