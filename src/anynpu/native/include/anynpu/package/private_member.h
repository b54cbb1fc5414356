#pragma once

// Defines `name()`, a pointer to a member of one of PyTorch's classes that is not public. An
// explicit instantiation may name such a member. If PyTorch renames it, the build fails.
#define ANYNPU_PRIVATE_MEMBER(name, member) \
  auto name();                              \
  template <auto pointer>                   \
  struct name##_access {                    \
    friend auto name() { return pointer; }  \
  };                                        \
  template struct name##_access<&member>
