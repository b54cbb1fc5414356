#pragma once

// The core is built with hidden visibility. This marks what other libraries link against.
#define ANYNPU_API __attribute__((visibility("default")))
