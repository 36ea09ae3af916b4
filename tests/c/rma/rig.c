#include "conformance.h"

#include <dirent.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"

static char *folder, *key;
static dn_path chosen;

static void remove_key(void) {
    unlink(key);
    rmdir(folder);
}

void rig_enter_network(void) {
    const char *temporary = getenv("TMPDIR");
    folder = dn_format("%s/danaus-rma-XXXXXX", temporary ? temporary : "/tmp");
    if (!mkdtemp(folder))
        abort();
    key = dn_format("%s/key", folder);
    setenv("DANAUS_KEY_FILE", key, 1);
    setenv("DANAUS_INTERFACE", "127.0.0.1", 1);
    (void)atexit(remove_key);
}

void rig_choose(dn_path path) {
    chosen = path;
}

static size_t open_descriptors(void) {
    DIR *listing = opendir("/proc/self/fd");
    size_t count = 0;
    while (listing && readdir(listing))
        count++;
    if (listing)
        closedir(listing);
    return count;
}

int rig_set_up(void **state) {
    rig *on = *state = dn_alloc(1, sizeof *on);
    on->descriptors = open_descriptors();
    on->theirs = memset(dn_alloc(1, BLOCK_BYTES), THEIRS, BLOCK_BYTES);
    on->ours = memset(dn_alloc(1, BLOCK_BYTES), OURS, BLOCK_BYTES);
    assert_int_equal(dn_windows_start(&on->windows), DANAUS_OK);
    assert_int_equal(dn_windows_locate(on->windows, &on->owner), DANAUS_OK);
    on->owner.host += chosen == DN_PATH_TCP || chosen == DN_PATH_VERBS;
    on->conduit = dn_conduit_new(&on->owner);
    on->window =
        dn_windows_expose(on->windows, on->theirs + MARGIN, WINDOW_BYTES, DN_WINDOW_WRITABLE);
    return 0;
}

int rig_tear_down(void **state) {
    rig *on = *state;
    dn_conduit_free(on->conduit);
    dn_windows_free(on->windows);
    int leaked = open_descriptors() != on->descriptors;
    free(on->theirs);
    free(on->ours);
    free(on);
    return leaked;
}

dn_move rig_move(const rig *on, bool writing) {
    return (dn_move){.window = on->window,
                     .writing = writing,
                     .data = on->ours + MARGIN,
                     .size = WINDOW_BYTES,
                     .end = WINDOW_BYTES,
                     .paths = chosen};
}

danaus_status rig_carry(rig *on, dn_move move) {
    dn_path path;
    return dn_conduit_move(on->conduit, &move, patiently(), &path);
}

dn_limits patiently(void) {
    return (dn_limits){dn_deadline_ns(120 * DN_SECOND), DANAUS_FOREVER, -1};
}

bool is_filled(const unsigned char *bytes, size_t size, unsigned char value) {
    return !size || (*bytes == value && !memcmp(bytes, bytes + 1, size - 1));
}
