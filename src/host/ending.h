/* How a process ended, in words. */
#ifndef DN_HOST_ENDING_H
#define DN_HOST_ENDING_H

typedef struct dn_ending {
    int signal;      /* or 0 */
    int exit_status; /* or -1 */
    char text[48];   /* as "was killed by SIGSEGV" */
} dn_ending;

dn_ending dn_ending_of(int wait_status);

#endif /* DN_HOST_ENDING_H */
