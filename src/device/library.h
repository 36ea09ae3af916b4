/* Finding a vendor's library at run time, and filling a table from it. */
#ifndef DN_DEVICE_LIBRARY_H
#define DN_DEVICE_LIBRARY_H

#include <stdbool.h>
#include <stddef.h>

#include "danaus/base.h"

typedef struct dn_library_name {
    /* How the name of any copy's file begins. A wheel may drop the version, or add a hash. */
    const char *stem;
    /* To load if none is mapped, best first, up to a NULL. */
    const char *sonames[4];
    /* Where its package lies off the loader's path: a variable that names that, and a default. */
    const char *root_variable;
    const char *root;
} dn_library_name;

typedef struct dn_symbol {
    const char *name;
    size_t offset;
    bool required;
} dn_symbol;

enum { DN_OPTIONAL, DN_REQUIRED };

/* The copy that the process has mapped, or NULL. Loads nothing. */
void *dn_library_mapped(const dn_library_name *name);
/* The mapped copy, or else a newly loaded one. Neither is ever unloaded. */
danaus_status dn_library_load(const dn_library_name *name, void **library);
const char *dn_library_path(void *library);

/* Sets each function pointer of `table`, an optional one to NULL if it is missing. */
danaus_status dn_library_bind(void *library, const dn_symbol *symbols, size_t count, void *table);

#endif /* DN_DEVICE_LIBRARY_H */
