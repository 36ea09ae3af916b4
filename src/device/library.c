#include "device/library.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/memory.h"

typedef struct search {
    const char *stem;
    char *path;
} search;

static int examine(struct dl_phdr_info *object, size_t size, void *context) {
    (void)size;
    search *wanted = context;
    const char *slash = strrchr(object->dlpi_name, '/');
    const char *file = slash ? slash + 1 : object->dlpi_name;
    size_t length = strlen(wanted->stem);
    if (strncmp(file, wanted->stem, length) != 0)
        return 0;
    /* Neither libcudart nor libnccl-net, but libamdhip64-3f0c1a2b.so. */
    const char *rest = file + length;
    size_t hash = *rest == '-' ? strspn(rest + 1, "0123456789abcdef") : 0;
    if (strncmp(hash ? rest + 1 + hash : rest, ".so", 3) != 0)
        return 0;
    wanted->path = dn_strdup(object->dlpi_name);
    return 1;
}

void *dn_library_mapped(const dn_library_name *name) {
    search wanted = {name->stem, NULL};
    dl_iterate_phdr(examine, &wanted);
    void *library = wanted.path ? dlopen(wanted.path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    free(wanted.path);
    return library;
}

/* A file that is there and does not load says more than the others' absence. */
static void *try_file(const char *folder, const char *soname, char *reason, size_t size) {
    char *path = folder ? dn_format("%s/lib/%s", folder, soname) : dn_strdup(soname);
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    const char *error = library ? NULL : dlerror();
    if (error &&
        (!*reason || strncmp(error, path, strlen(path)) != 0 || !strstr(error, "No such file")))
        snprintf(reason, size, "%s", error);
    free(path);
    return library;
}

danaus_status dn_library_load(const dn_library_name *name, void **library) {
    const char *chosen = name->root_variable ? getenv(name->root_variable) : NULL;
    const char *root = chosen && *chosen ? chosen : name->root;
    char reason[512] = "";
    *library = dn_library_mapped(name);
    for (const char *const *soname = name->sonames; !*library && *soname; soname++)
        *library = try_file(NULL, *soname, reason, sizeof reason);
    for (const char *const *soname = name->sonames; !*library && root && *soname; soname++)
        *library = try_file(root, *soname, reason, sizeof reason);
    return *library ? DANAUS_OK : dn_fail(DANAUS_ENOTFOUND, "%s", reason);
}

const char *dn_library_path(void *library) {
    struct link_map *map;
    return dlinfo(library, RTLD_DI_LINKMAP, (void *)&map) == 0 ? map->l_name : "";
}

danaus_status dn_library_bind(void *library, const dn_symbol *symbols, size_t count, void *table) {
    for (const dn_symbol *symbol = symbols; symbol < symbols + count; symbol++) {
        void *address = dlsym(library, symbol->name);
        if (!address && symbol->required)
            return dn_fail(DANAUS_ENOTFOUND, "%s is too old: it has no %s",
                           dn_library_path(library), symbol->name);
        memcpy((char *)table + symbol->offset, (const void *)&address, sizeof address);
    }
    return DANAUS_OK;
}
