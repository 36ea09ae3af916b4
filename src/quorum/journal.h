/* The Lighthouse's state file, and the events that nobody has taken yet.
 *
 * The file is a header and records, each a whole snapshot and the events since the record before.
 * It is written but not synced: it must outlive a process, and no member outlives the machine. */
#ifndef DN_QUORUM_JOURNAL_H
#define DN_QUORUM_JOURNAL_H

#include "danaus/base.h"
#include "quorum/codec.h"

typedef struct dn_journal {
    char *path; /* NULL with no file */
    int fd;
    size_t file_size;
    bool started; /* this process has written the file whole */
    bool behind;  /* a write failed, and the file says so */
    bool keep_events;
    dn_buffer events;
    dn_buffer record;
} dn_journal;

/* Locks the file, and gives its last snapshot, or none if it is new. Close it on failure too. */
danaus_status dn_journal_open(dn_journal *journal, const char *path, bool keep_events,
                              dn_buffer *snapshot);
void dn_journal_close(dn_journal *journal);

/* Returns 0 or an errno. After a failure the file is refused by dn_journal_open, until a later
 * save succeeds. */
int dn_journal_save(dn_journal *journal, const dn_buffer *snapshot, const dn_buffer *events);
/* Drops the events numbered up to `number`. */
void dn_journal_forget(dn_journal *journal, uint64_t number);

#endif /* DN_QUORUM_JOURNAL_H */
