/* Compile-time comparisons of our declarations with a vendor's. Nothing here is ever run. */
#ifndef TESTS_GPU_HEADERS_CHECK_H
#define TESTS_GPU_HEADERS_CHECK_H

#include <assert.h>
#include <stddef.h>

#define SAME_VALUE(ours, theirs) static_assert((long long)(ours) == (long long)(theirs), #theirs);

#define SAME_PROTOTYPE(symbol, result, parameters)                                                 \
    static_assert(__builtin_types_compatible_p(__typeof__(symbol), result parameters), #symbol);

/* Integers, enums and pointers travel in the same registers, and floating point does not. */
#define IS_WORD(type) (__builtin_classify_type((type)0) <= __builtin_classify_type((void *)0))
#define SAME_WORD(ours, theirs)                                                                    \
    static_assert(sizeof(ours) == sizeof(theirs) && IS_WORD(ours) && IS_WORD(theirs), #theirs);

#define SAME_SIZE(ours, theirs)                                                                    \
    static_assert(sizeof(ours) == sizeof(theirs) && _Alignof(ours) == _Alignof(theirs), #theirs);

#define SAME_FIELD(ours, our_field, theirs, their_field)                                           \
    static_assert(offsetof(ours, our_field) == offsetof(theirs, their_field) &&                    \
                      sizeof(((ours *)0)->our_field) == sizeof(((theirs *)0)->their_field),        \
                  #theirs "." #their_field);

#endif /* TESTS_GPU_HEADERS_CHECK_H */
