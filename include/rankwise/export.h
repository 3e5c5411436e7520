#pragma once

/** Marks what the shared library exports. Everything else in it is private. */
#define RANKWISE_API __attribute__((visibility("default")))
