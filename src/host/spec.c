#include "host/spec.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/wire.h"
#include "host/protocol.h"

enum { DEFAULT_TAIL_LINES = 20 };

static void put_list(dn_buffer *out, const char *const *list) {
    uint32_t count = 0;
    while (list && list[count])
        count++;
    dn_put_u32(out, count);
    for (uint32_t i = 0; i < count; i++)
        dn_put_text(out, list[i]);
}

static char **get_list(dn_reader *in) {
    size_t count = dn_get_u32(in);
    count = DN_MIN(count, in->left);
    char **list = dn_alloc(count + 1, sizeof *list);
    for (size_t i = 0; i < count; i++)
        list[i] = (char *)dn_get_text(in);
    return list;
}

/* The agent's directory is not ours, so the path must be absolute. */
static void put_directory(dn_buffer *out, const char *wanted) {
    if (wanted && wanted[0] == '/') {
        dn_put_text(out, wanted);
        return;
    }
    char *ours = getcwd(NULL, 0);
    char *path = dn_format("%s/%s", ours ? ours : "", wanted ? wanted : "");
    dn_put_text(out, path);
    free(path);
    free(ours);
}

static bool write_all(int fd, const char *data, size_t size) {
    while (size) {
        ssize_t written = TEMP_FAILURE_RETRY(write(fd, data, size));
        if (written < 0)
            return false;
        data += written;
        size -= (size_t)written;
    }
    return true;
}

danaus_status dn_spec_write(const danaus_proc_options *options, int *fd) {
    dn_binding binding;
    danaus_status status = dn_binding_parse(&binding, options);
    if (status)
        return status;
    dn_buffer out = {0};
    dn_put_u64(&out, options->id);
    dn_put_text(&out, options->name);
    dn_put_text(&out, options->program ? options->program : options->argv[0]);
    put_list(&out, options->argv);
    put_list(&out, options->env ? options->env : (const char *const *)environ);
    put_directory(&out, options->cwd);
    dn_put_text(&out, options->template_key);
    dn_put_u8(&out, options->template_key != NULL);
    dn_put_bytes(&out, &binding, sizeof binding);
    dn_put_u8(&out, options->forward_output);
    dn_put_u32(&out, options->tail_lines ? options->tail_lines : DEFAULT_TAIL_LINES);
    dn_put_u64(&out, options->start_idle_ns);
    dn_put_u64(&out, options->frozen_ns);
    dn_put_u64(&out, options->owner_frozen_ns);
    /* So that the payload may be read in place, whatever its type. */
    while (out.size % _Alignof(max_align_t))
        dn_put_u8(&out, 0);

    *fd = memfd_create("danaus-spec", MFD_CLOEXEC);
    if (*fd < 0 || !write_all(*fd, (char *)out.data, out.size) ||
        !write_all(*fd, options->payload, options->payload_size)) {
        status = dn_fail_errno("cannot write down the proc's options");
        dn_close_fds(fd, 1);
    }
    dn_buffer_free(&out);
    return status;
}

static bool parse(dn_spec *spec, size_t size) {
    dn_reader in = dn_reader_of(spec->storage, size);
    spec->id = dn_get_u64(&in);
    spec->name = dn_get_text(&in);
    spec->program = dn_get_text(&in);
    spec->argv = get_list(&in);
    spec->env = get_list(&in);
    spec->cwd = dn_get_text(&in);
    const char *key = dn_get_text(&in);
    spec->template_key = dn_get_u8(&in) ? key : NULL;
    dn_get_bytes(&in, &spec->binding, sizeof spec->binding);
    spec->forward_output = dn_get_u8(&in);
    spec->tail_lines = dn_get_u32(&in);
    spec->start_idle_ns = dn_get_u64(&in);
    spec->frozen_ns = dn_get_u64(&in);
    spec->owner_frozen_ns = dn_get_u64(&in);
    dn_get_view(&in, (in.left - size) % _Alignof(max_align_t));
    spec->payload = in.data;
    spec->payload_size = in.left;
    return !in.failed;
}

danaus_status dn_spec_read(dn_spec *spec, int fd) {
    *spec = (dn_spec){0};
    struct stat file;
    if (fstat(fd, &file) < 0)
        return dn_fail_errno("cannot read its options");
    size_t size = (size_t)file.st_size;
    if (!(spec->storage = malloc(size + 1)))
        return dn_fail(DANAUS_ENOMEM, "no memory for its %zu bytes of options", size);
    if (pread(fd, spec->storage, size, 0) == file.st_size && parse(spec, size))
        return DANAUS_OK;
    dn_spec_free(spec);
    return dn_fail(DANAUS_EPROTOCOL, "its options are malformed");
}

void dn_spec_free(dn_spec *spec) {
    free(spec->argv);
    free(spec->env);
    free(spec->storage);
    *spec = (dn_spec){0};
}

danaus_status dn_spec_apply(const dn_spec *spec) {
    environ = spec->env;
    if (chdir(spec->cwd) < 0)
        return dn_fail_errno("cannot enter %s", spec->cwd);
    return dn_binding_apply(&spec->binding);
}
