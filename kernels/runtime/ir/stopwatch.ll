; Times `calls` calls in a row, stopping at the first that fails. Stores nanoseconds and gives the last status.
; `own.reserve`, unless null, supplies the scratch in place of the arenas.
define i32 @tw_time(ptr %entry, i64 %threads, ptr %buffers, ptr %sizes, ptr %own.reserve, i64 %calls, ptr %elapsed.at) {
start:
  %usual = icmp eq ptr %own.reserve, null
  %reserve = select i1 %usual, ptr @reserve, ptr %own.reserve
  %began = call i64 @nanoseconds()
  br label %again
again:
  %made = phi i64 [ 1, %start ], [ %made.next, %again ]
  %status = call i32 @invoke(ptr %entry, i64 %threads, ptr %buffers, ptr %sizes, ptr %reserve)
  %made.next = add i64 %made, 1
  %fine = icmp eq i32 %status, 0
  %due = icmp slt i64 %made, %calls
  %more = and i1 %fine, %due
  br i1 %more, label %again, label %done
done:
  %ended = call i64 @nanoseconds()
  %elapsed = sub i64 %ended, %began
  store i64 %elapsed, ptr %elapsed.at
  ret i32 %status
}
