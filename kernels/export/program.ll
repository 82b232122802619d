; What the export of a whole program adds: its weights. Linux and macOS agree on these constants.
; Status 5: the weights cannot be read, or are not the ones that this code was exported with.

declare i32 @close(i32)
declare i64 @lseek(i32, i64, i32)
declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare i32 @munmap(ptr, i64)
declare i32 @open(ptr, i32, ...)

; Maps the file and hands its address over; or, on any failure, null.
define internal i32 @map_weights(i32 %admission, ptr %result.at, ptr %path, i64 %bytes, i128 %checksum) {
entry:
  %nowhere = icmp eq ptr %result.at, null
  br i1 %nowhere, label %refused, label %clear
clear:
  store ptr null, ptr %result.at
  %admitted = icmp eq i32 %admission, 0
  br i1 %admitted, label %open, label %refused
open:
  %file = call i32 (ptr, i32, ...) @open(ptr %path, i32 0)  ; O_RDONLY
  %absent = icmp slt i32 %file, 0
  br i1 %absent, label %wrong, label %measure
measure:
  %size = call i64 @lseek(i32 %file, i64 0, i32 2)  ; SEEK_END
  %whole = icmp eq i64 %size, %bytes
  br i1 %whole, label %map, label %short
short:
  call i32 @close(i32 %file)
  br label %wrong
map:
  %start = call ptr @mmap(ptr null, i64 %bytes, i32 1, i32 2, i32 %file, i64 0)  ; PROT_READ, MAP_PRIVATE
  call i32 @close(i32 %file)
  %unmapped = icmp eq ptr %start, inttoptr (i64 -1 to ptr)
  br i1 %unmapped, label %exhausted, label %check
check:
  %found = call i128 @checksum(ptr %start, i64 %bytes)
  %ours = icmp eq i128 %found, %checksum
  br i1 %ours, label %done, label %drop
done:
  store ptr %start, ptr %result.at
  ret i32 0
drop:
  call i32 @munmap(ptr %start, i64 %bytes)
  br label %wrong
wrong:
  ret i32 5
exhausted:
  ret i32 1
refused:
  ret i32 %admission
}

define internal void @unmap_weights(ptr %start, i64 %bytes) {
  %none = icmp eq ptr %start, null
  br i1 %none, label %done, label %unmap
unmap:
  call i32 @munmap(ptr %start, i64 %bytes)
  br label %done
done:
  ret void
}

; Fletcher's, on 64-bit words: the sum of the words, and above it the sum of those sums.
define internal i128 @checksum(ptr %start, i64 %bytes) {
entry:
  br label %next
next:
  %offset = phi i64 [ 0, %entry ], [ %offset.next, %next ]
  %sum = phi i64 [ 0, %entry ], [ %sum.next, %next ]
  %sums = phi i64 [ 0, %entry ], [ %sums.next, %next ]
  %word.at = getelementptr i8, ptr %start, i64 %offset
  %word = load i64, ptr %word.at
  %sum.next = add i64 %sum, %word
  %sums.next = add i64 %sums, %sum.next
  %offset.next = add i64 %offset, 8
  %more = icmp ult i64 %offset.next, %bytes
  br i1 %more, label %next, label %done
done:
  %low = zext i64 %sum.next to i128
  %wide = zext i64 %sums.next to i128
  %high = shl i128 %wide, 64
  %both = or i128 %low, %high
  ret i128 %both
}
