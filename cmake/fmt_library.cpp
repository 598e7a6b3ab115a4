// fmt's library part, from its headers, so that nothing that is installed depends on fmt. As
// headers alone it would be compiled into every file.
#include <fmt/format-inl.h>

template auto fmt::detail::thousands_sep_impl<char>(fmt::locale_ref) -> thousands_sep_result<char>;
template auto fmt::detail::decimal_point_impl<char>(fmt::locale_ref) -> char;
