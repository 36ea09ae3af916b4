#include "quorum/journal.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/random.h"
#include "link/guard.h"
#include "quorum/event.h"

#define FORMAT 1
#define MAX_EVENT_BYTES (64u << 20)
#define MIN_REWRITE_BYTES (1u << 20)

/* Followed by a byte for the format, and one that is set while the file is behind. */
static const char MAGIC[] = "danaus lighthouse\n";
enum { MAGIC_BYTES = sizeof MAGIC - 1, BEHIND_OFFSET = MAGIC_BYTES + 1 };

typedef struct record_header {
    uint32_t snapshot_size;
    uint32_t events_size;
    uint64_t sizes_checksum; /* tells a damaged size from a record that a kill cut short */
    uint64_t checksum;
} record_header;

static uint64_t checksum(const uint8_t *data, size_t size) {
    uint64_t sum = size;
    for (size_t done = 0; done < size; done += sizeof sum) {
        uint64_t word = 0;
        memcpy(&word, data + done, DN_MIN(sizeof word, size - done));
        sum = dn_mix(sum ^ word) + 1;
    }
    return sum;
}

static uint64_t checksum_sizes(const record_header *header) {
    return checksum((const uint8_t *)header, offsetof(record_header, sizes_checksum));
}

static void put_record(dn_buffer *out, const dn_buffer *snapshot, const dn_buffer *events) {
    record_header header = {.snapshot_size = (uint32_t)snapshot->size,
                            .events_size = (uint32_t)events->size};
    size_t begin = out->size;
    dn_buffer_extend(out, sizeof header);
    dn_put_bytes(out, snapshot->data, snapshot->size);
    dn_put_bytes(out, events->data, events->size);
    header.sizes_checksum = checksum_sizes(&header);
    header.checksum = checksum(out->data + begin + sizeof header, snapshot->size + events->size);
    memcpy(out->data + begin, &header, sizeof header);
}

/* A last record that is cut short was never acted on. */
static bool read_records(dn_journal *journal, dn_reader file, dn_buffer *snapshot) {
    while (file.left >= sizeof(record_header)) {
        record_header header;
        dn_get_bytes(&file, &header, sizeof header);
        size_t size = (size_t)header.snapshot_size + header.events_size;
        if (header.sizes_checksum != checksum_sizes(&header))
            return false;
        const uint8_t *body = dn_get_view(&file, size);
        if (!body)
            break;
        if (header.checksum != checksum(body, size))
            return false;
        dn_blob_set(snapshot, body, header.snapshot_size);
        if (journal->keep_events)
            dn_put_bytes(&journal->events, body + header.snapshot_size, header.events_size);
    }
    return snapshot->size;
}

static danaus_status parse(dn_journal *journal, dn_reader file, dn_buffer *snapshot) {
    const char *path = journal->path, *magic = dn_get_view(&file, MAGIC_BYTES);
    uint8_t format = dn_get_u8(&file), behind = dn_get_u8(&file);
    if (file.failed || memcmp(magic, MAGIC, MAGIC_BYTES) != 0)
        return dn_fail(DANAUS_EINVAL, "%s is not a Lighthouse's state file", path);
    if (format != FORMAT)
        return dn_fail(DANAUS_EINVAL, "the state file %s has format %d, and this Danaus reads %d",
                       path, format, FORMAT);
    if (behind)
        return dn_fail(DANAUS_EINVAL, "the state file %s is out of date, as a write to it failed",
                       path);
    if (!read_records(journal, file, snapshot))
        return dn_fail(DANAUS_EINVAL, "the state file %s is damaged", path);
    return DANAUS_OK;
}

static danaus_status load(dn_journal *journal, size_t size, dn_buffer *snapshot) {
    uint8_t *content = malloc(size);
    if (!content)
        return dn_fail(DANAUS_ENOMEM, "no memory to read the state file %s", journal->path);
    danaus_status status = pread(journal->fd, content, size, 0) == (ssize_t)size
                               ? parse(journal, dn_reader_of(content, size), snapshot)
                               : dn_fail_errno("cannot read the state file %s", journal->path);
    free(content);
    return status;
}

static int open_file(const char *path, int flags) {
    dn_guard_enter();
    int fd = dn_guard_keep(open(path, O_RDWR | O_CREAT | O_CLOEXEC | flags, 0600));
    dn_guard_leave();
    return fd;
}

danaus_status dn_journal_open(dn_journal *journal, const char *path, bool keep_events,
                              dn_buffer *snapshot) {
    *journal = (dn_journal){.fd = -1, .keep_events = keep_events};
    if (!path)
        return DANAUS_OK;
    journal->path = dn_strdup(path);
    journal->fd = open_file(path, 0);
    struct stat opened, named;
    if (journal->fd < 0)
        return dn_fail_errno("cannot open the state file %s", path);
    bool locked = !flock(journal->fd, LOCK_EX | LOCK_NB);
    if ((!locked && errno != EWOULDBLOCK) || fstat(journal->fd, &opened) || stat(path, &named))
        return dn_fail_errno("cannot lock the state file %s", path);
    if (!S_ISREG(opened.st_mode))
        return dn_fail(DANAUS_EINVAL, "the state file %s is not a plain file", path);
    /* Its owner may have just put a new file in its place. */
    if (!locked || opened.st_ino != named.st_ino)
        return dn_fail(DANAUS_EINVAL, "another Lighthouse is using the state file %s", path);
    return opened.st_size ? load(journal, (size_t)opened.st_size, snapshot) : DANAUS_OK;
}

void dn_journal_close(dn_journal *journal) {
    dn_guard_close(journal->fd);
    dn_buffer_free(&journal->events);
    dn_buffer_free(&journal->record);
    free(journal->path);
    *journal = (dn_journal){.fd = -1};
}

static int write_all(int fd, const dn_buffer *bytes, size_t offset) {
    for (size_t done = 0; done < bytes->size;) {
        ssize_t size = pwrite(fd, bytes->data + done, bytes->size - done, (off_t)(offset + done));
        if (size < 0 && errno != EINTR)
            return errno;
        done += (size_t)DN_MAX(size, 0);
    }
    return 0;
}

static int append(dn_journal *journal, const dn_buffer *snapshot, const dn_buffer *events) {
    put_record(&journal->record, snapshot, events);
    int error = write_all(journal->fd, &journal->record, journal->file_size);
    journal->file_size += journal->record.size;
    return error;
}

static int rewrite(dn_journal *journal, const dn_buffer *snapshot) {
    dn_put_bytes(&journal->record, MAGIC, MAGIC_BYTES);
    dn_put_u8(&journal->record, FORMAT);
    dn_put_u8(&journal->record, false);
    put_record(&journal->record, snapshot, &journal->events);

    char *draft = dn_format("%s.new", journal->path);
    int fd = open_file(draft, O_TRUNC | O_NOFOLLOW);
    int error = fd < 0 || flock(fd, LOCK_EX | LOCK_NB) ? errno : write_all(fd, &journal->record, 0);
    if (!error && rename(draft, journal->path))
        error = errno;
    if (error && fd >= 0)
        unlink(draft);
    free(draft);
    dn_guard_close(error ? fd : journal->fd);
    if (!error) {
        journal->fd = fd;
        journal->file_size = journal->record.size;
        journal->started = true;
    }
    return error;
}

/* Overwriting a byte needs no space. If even that fails, members tell a replacement that it is
 * behind. */
static void mark_behind(const dn_journal *journal) {
    uint8_t set = true;
    write_all(journal->fd, &(dn_buffer){.data = &set, .size = 1}, BEHIND_OFFSET);
}

static void drop_events(dn_journal *journal, uint64_t up_to, size_t keep_bytes) {
    dn_reader rest = dn_reader_of(journal->events.data, journal->events.size), ahead = rest, event;
    while (dn_frame_next(&ahead, &event) &&
           (rest.left > keep_bytes || dn_event_number(event) <= up_to))
        rest = ahead;
    dn_buffer_consume(&journal->events, journal->events.size - rest.left);
}

int dn_journal_save(dn_journal *journal, const dn_buffer *snapshot, const dn_buffer *events) {
    if (journal->keep_events)
        dn_put_bytes(&journal->events, events->data, events->size);
    if (journal->events.size > MAX_EVENT_BYTES)
        drop_events(journal, 0, MAX_EVENT_BYTES / 2);
    if (!journal->path)
        return 0;
    size_t needed = snapshot->size + journal->events.size;
    bool appendable = journal->started && !journal->behind &&
                      journal->file_size < MIN_REWRITE_BYTES + 16 * needed;
    journal->record.size = 0;
    int error = appendable ? append(journal, snapshot, events) : rewrite(journal, snapshot);
    if (error && journal->started && !journal->behind)
        mark_behind(journal);
    journal->behind = error;
    return error;
}

void dn_journal_forget(dn_journal *journal, uint64_t number) {
    drop_events(journal, number, SIZE_MAX);
}
